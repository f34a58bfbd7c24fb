#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "parallel/world.hpp"

namespace rankwise {

/// The state of the link through which one rank's GPU writes to another's memory.
enum class PeerAccess : std::uint8_t {
  unavailable,  ///< The peer is on another host, or its memory cannot be mapped.
  verified,     ///< Real transfers arrived intact.
  broken,       ///< The memory was mapped, but writes were lost or corrupted.
};

/// Returns the state of the link from each rank of this host to this rank, whose GPU is `gpu_uuid`. Collective.
std::vector<PeerAccess> test_peer_access(const World& world, const std::string& gpu_uuid);

}  // namespace rankwise
