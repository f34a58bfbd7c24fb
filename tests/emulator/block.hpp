#pragma once

#include <cuda.h>

#include <functional>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "emulator/async_copies.hpp"
#include "emulator/faults.hpp"
#include "emulator/guarded_memory.hpp"

namespace rankwise::emulator {

/// Returns a number below `bound` from the generator that RANKWISE_EMULATOR_SEED seeds.
std::size_t draw_random(std::size_t bound);

struct Kernel {
  const void* function;
  std::function<void()> body;
  dim3 grid_shape;
  dim3 block_shape;
  std::size_t shared_bytes;
  unsigned cluster_size = 1;
  bool is_programmatic_dependent = false;
};

/// A hardware barrier, which counts warps.
struct WarpBarrier {
  /// Releases the waiting warps if `expected_count` have arrived.
  void release_if_complete(int expected_count);

  int arrived_count = 0;
  int true_predicate_count = 0;
  std::vector<Warp*> waiting_warps;
};

struct Cluster {
  std::vector<Block*> blocks;  ///< By rank; null after the block has exited.
  int live_warp_count = 0;
  WarpBarrier barrier;
};

/// A resident thread block.
class Block {
 public:
  /// The address of dynamic shared memory. As on Hopper, the first kilobyte is reserved.
  static constexpr SharedAddress kSharedBase = 1024;

  /// Appends the block to `cluster`.
  Block(const Kernel& kernel, uint3 index, std::shared_ptr<Cluster> cluster);
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block();

  /// Runs ready warps in random order for one time slice. Returns false if all were blocked.
  bool run_time_slice(bool is_grid_dependency_complete);
  bool has_exited() const { return live_warp_count_ == 0; }
  bool has_launched_dependents() const { return has_launched_dependents_ || has_exited(); }
  std::string describe() const;
  /// Lists what each live warp waits for.
  std::string describe_warps() const;

  const Kernel& get_kernel() const { return kernel_; }
  AsyncCopyUnit& get_copy_unit() { return copy_unit_; }
  Block& get_cluster_block(int rank) const;

  /// Checks the bounds and alignment of an access to dynamic shared memory.
  std::byte* resolve_address(SharedAddress address, std::size_t bytes, unsigned alignment) const {
    const std::size_t offset = address - kSharedBase;
    verify(offset + bytes <= shared_memory_.size(),
           "out-of-bounds access of {} bytes at offset {} of {} bytes of shared memory", bytes,
           static_cast<int>(offset), shared_memory_.size());
    verify(offset % alignment == 0, "misaligned access: shared memory offset {} is not a multiple of {}", offset,
           alignment);
    return shared_memory_.data() + offset;
  }

  bool arrive_at_barrier(Warp& warp);
  void retire_warp(const Warp& warp);
  /// Returns true on the first call.
  bool launch_dependents() { return !std::exchange(has_launched_dependents_, true); }
  bool is_grid_dependency_complete() const { return is_grid_dependency_complete_; }
  void claim_static_memory(std::span<std::byte> section);

 private:
  Warp* select_ready_warp() const;

  const Kernel& kernel_;
  uint3 index_;
  std::shared_ptr<Cluster> cluster_;
  std::vector<Warp*> warps_;
  int live_warp_count_ = 0;
  std::array<WarpBarrier, kClusterBarrier> barriers_;
  GuardedMemory shared_memory_;
  std::span<std::byte> static_section_;
  std::vector<std::byte> saved_static_memory_;
  AsyncCopyUnit copy_unit_{*this};
  bool has_launched_dependents_ = false;
  bool is_grid_dependency_complete_ = false;
};

inline Block* current_block = nullptr;

}  // namespace rankwise::emulator
