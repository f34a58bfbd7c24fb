#pragma once

// Each CUDA thread is a fiber. One fiber runs at a time, until it blocks; it then switches directly to another ready
// lane of its warp, or to the scheduler if there is none.

#include <vector_types.h>

#include <array>
#include <boost/context/detail/fcontext.hpp>
#include <cstdint>
#include <vector>
#include "kernels/weight.hpp"

/// For functions that switch fibers. A return after a switch is mispredicted, and costs more than the switch.
#define RANKWISE_INLINE [[gnu::always_inline]] inline

namespace rankwise::emulator {

inline constexpr int kWarpSize = 32;

using SharedAddress = std::uint32_t;
using LaneMask = std::uint32_t;
template <class T>
using PerLane = std::array<T, kWarpSize>;

class Block;
struct Warp;

/// One cp.async instruction.
struct ThreadCopy {
  std::byte* target;
  const void* source;
  int valid_bytes;
};

struct Thread {
  LaneMask get_mask() const { return LaneMask{1} << lane; }

  boost::context::detail::fcontext_t context = nullptr;
  Warp* warp = nullptr;
  uint3 index{};
  int lane = 0;
  int wgmma_count = 0;  ///< The entries of `Warp::wgmmas` that this thread has issued.
  int wgmma_group_count = 0;
  std::uintptr_t max_polled_address = 0;
  std::vector<ThreadCopy> pending_copies;
  std::size_t completed_copy_count = 0;
};

struct Fragment {
  std::uint32_t words[4];
};

/// The operands of a WGMMA that all lanes must agree on.
struct WgmmaOperands {
  bool operator==(const WgmmaOperands&) const = default;

  bool is_f16;
  bool is_b_transposed;
  bool accumulate;
  int column_count;
  std::uint64_t a_descriptor;  ///< Zero if A is in registers.
  std::uint64_t b_descriptor;
  /// If not `dense`, both operands are bytes of this encoding, and the accumulators of `int8` are integers.
  WeightEncoding byte_encoding = WeightEncoding::dense;
};

struct PendingWgmma {
  WgmmaOperands operands;
  int group;
  PerLane<float*> accumulators;
  PerLane<Fragment> a_fragments;
};

struct BarrierArrival {
  int barrier;
  int thread_count;
  bool waits;
};

/// Executes a collective instruction once all live lanes have joined it. Returns false if the warp stays blocked.
using Collective = bool (*)(Warp&);

struct Warp {
  Warp();
  Warp(const Warp&) = delete;
  Warp& operator=(const Warp&) = delete;

  /// Makes the lanes in the current collective ready.
  void resume_joined_lanes();
  /// Returns the next ready lane, or `scheduler_thread` if there is none.
  Thread* select_next_thread();

  // A live lane is in one of the last four masks, or waits for an mbarrier.
  LaneMask live_lanes = 0;
  LaneMask ready_lanes = 0;
  LaneMask joined_lanes = 0;
  LaneMask polling_lanes = 0;
  LaneMask grid_dependent_lanes = 0;
  int first_lane = 0;  ///< Lanes run in cyclic order from this random one.
  Collective collective = nullptr;
  Block* block = nullptr;

  // The operands and results of collectives. A lane accesses only its own elements.
  LaneMask predicates = 0;
  BarrierArrival arrival{};
  PerLane<std::uint64_t> operands{};
  PerLane<std::uint64_t> results{};
  PerLane<std::uint8_t> source_lanes{};
  PerLane<float*> accumulators{};
  PerLane<Fragment> fragments{};
  std::uint32_t a_words[4][kWarpSize]{};
  std::uint32_t b_words[8][8]{};

  std::vector<PendingWgmma> wgmmas;
  PerLane<Thread> threads;
};

/// Represents the host thread that runs the scheduler.
inline Thread scheduler_thread;
inline Thread* current_thread = &scheduler_thread;

/// Counts the events that can end another thread's polling. While it is constant, polling threads may be deadlocked.
inline std::uint64_t progress_count = 0;

/// A thread yields once in this many polls. A test of a poll limit raises it, to reach the limit in seconds.
inline std::uint64_t polls_per_yield = 1;

RANKWISE_INLINE void switch_to(Thread* next) {
  Thread* const self = current_thread;
  if (next == self) return;
  current_thread = next;
  auto [context, previous] = boost::context::detail::jump_fcontext(next->context, self);
  static_cast<Thread*>(previous)->context = context;
}

// A function that returns `Thread*` may block the current thread. The caller passes the result to `switch_to`.

/// Blocks the current thread until it is added to `ready_lanes` again.
Thread* suspend_thread();
Thread* join_collective(Collective collective);

}  // namespace rankwise::emulator
