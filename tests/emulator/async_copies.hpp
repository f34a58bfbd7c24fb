#pragma once

#include <cuda.h>

#include <span>
#include <variant>
#include <vector>

#include "emulator/warp.hpp"

namespace rankwise::emulator {

/// Applies the swizzle of TMA and WGMMA, which permutes the 16-byte chunks within rows of `row_bytes`.
constexpr SharedAddress apply_swizzle(SharedAddress address, unsigned row_bytes) {
  return address ^ (address >> 3 & (row_bytes - 16));
}

/// A block's mbarriers, and the copies to its shared memory that signal them. A copy poisons its target when it is
/// issued, and completes as late as possible: when all warps are blocked, and one of them waits for its mbarrier.
class AsyncCopyUnit {
 public:
  /// The first `count` cp.async instructions that `thread` has issued.
  struct ThreadCopies {
    Thread* thread;
    std::size_t count;
  };
  struct BulkCopy {
    std::byte* target;
    const void* source;
    int bytes;
  };
  struct BoxCopy {
    SharedAddress target;
    CUtensorMap map;
    int row;
    int column;
  };
  using Copy = std::variant<ThreadCopies, BulkCopy, BoxCopy>;

  explicit AsyncCopyUnit(Block& block) : block_(block) {}

  /// Counts arrivals and changes the number of pending bytes. Ends the phase if neither is outstanding.
  void update_mbarrier(SharedAddress barrier, int arrival_count, int byte_count_change);
  /// Returns false if the phase has already ended. Otherwise `thread` becomes ready when it ends.
  bool add_waiter(SharedAddress barrier, int parity, const Thread& thread);
  void enqueue(SharedAddress barrier, const Copy& copy) { copies_.emplace_back(barrier, copy); }

  bool has_awaited_copies() const;
  /// Completes the copies of one random mbarrier that a thread waits for. Returns false if there is none.
  bool complete_awaited_copies();
  /// Reports a fault if a copy would write to shared memory after the block has exited.
  void check_idle(std::span<Warp* const> warps) const;

 private:
  struct Waiter {
    SharedAddress barrier;
    Warp* warp;
    LaneMask lanes;
  };
  struct PendingCopy {
    SharedAddress barrier;
    Copy copy;
  };

  bool has_copies(SharedAddress barrier) const;
  void complete_copy(SharedAddress barrier, const ThreadCopies& copies);
  void complete_copy(SharedAddress barrier, const BulkCopy& copy);
  void complete_copy(SharedAddress barrier, const BoxCopy& copy);

  Block& block_;
  std::vector<Waiter> waiters_;
  std::vector<PendingCopy> copies_;
};

}  // namespace rankwise::emulator
