#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "kernels/backend.hpp"
#include "kernels/cpu/cpu_backend.hpp"
#include "parallel/communicator.hpp"
#include "parallel/world.hpp"

namespace rankwise {

enum class Device : std::uint8_t { automatic, cpu, cuda };

struct Rank;

struct RankOptions {
  Device device = Device::automatic;  ///< `automatic` is CUDA if every rank has a usable GPU.
  DType dtype = DType::f32;
  std::optional<int> thread_count;  ///< By default, the rank's partition of the cores.
  std::vector<int> gpus;            ///< Indices of the GPUs to use on each host; by default all.
  InstructionSet instruction_set = InstructionSet::best;
  AllReduceKind all_reduce = AllReduceKind::automatic;  ///< Between GPUs.
  OverlapMode overlap = OverlapMode::automatic;         ///< Of large all-reduces between GPUs with GEMMs.
  bool exact = false;                                   ///< See `Backend::is_exact`.
  TensorSplit tensor_split;
  bool splits_by_free_memory = false;  ///< Derives the split from the ranks' free memory instead.
  /// Makes a single process simulate this shard, without communication.
  std::optional<Shard> simulated_shard;
  std::function<void(Rank&)> on_created;  ///< If set, it can instrument the rank before anything runs on it.
};

/// One rank's shard, device and communicator. A draft model's copy shares the device.
struct Rank {
  Shard shard;
  std::shared_ptr<Backend> backend;
  std::shared_ptr<Communicator> communicator;
  int thread_count = 1;
  int ranks_per_device = 1;           ///< The number of ranks that use this rank's device memory, including this one.
  std::string gpu_uuid;               ///< Empty on the CPU.
  Index initial_free_gpu_memory = 0;  ///< The GPU's free bytes before this rank's first allocation.
};

/// Selects each rank's device, and creates its backend and communicator, which connects asynchronously. Collective.
Rank create_rank(const World& world, const RankOptions& options);
/// Waits for the connection, and tests it with an all-reduce under the world's timeout. Collective.
void verify_connection(const World& world, const Rank& rank);
/// Calls `create_rank` and then `verify_connection`.
Rank start_rank(const World& world, const RankOptions& options);

}  // namespace rankwise
