#pragma once

#include <array>
#include <cstdint>

#include "core/range.hpp"

namespace rankwise::cuda {

inline constexpr int kMaxPeers = 8;

/// The unit of the direct all-reduce: 8 bytes, which a GPU stores atomically in another GPU's memory.
using PeerPacket = std::uint64_t;

/// What a kernel needs to take part in a direct all-reduce. See all_reduce.cuh.
struct PeerGroup {
  int size = 0;  ///< Zero if the kernel's result is not reduced.
  unsigned max_packet_count = 0;
  PeerPacket* inbox = nullptr;                    ///< [2 buffers, size, max_packet_count], in this GPU's memory.
  std::array<PeerPacket*, kMaxPeers> outboxes{};  ///< This rank's row of each rank's inbox.
  unsigned* round_counter = nullptr;
  volatile int* missing_rank = nullptr;  ///< In host memory: -1, or the rank whose packet a poll timed out on.
  std::uint64_t timeout_ns = 0;
};

}  // namespace rankwise::cuda
