#pragma once

// The instructions that device code executes, through the vendor headers and the PTX headers. See warp.hpp for those
// that return `Thread*`.

#include <cuda.h>

#include <string_view>

#include "emulator/warp.hpp"

namespace rankwise::emulator {

// NOLINTBEGIN(readability-identifier-naming): CUDA's names. The scheduler sets them when it switches blocks.
inline uint3 blockIdx;
inline dim3 blockDim;
inline dim3 gridDim;
// NOLINTEND(readability-identifier-naming)

/// Prints `message` with the current kernel, block and thread, and aborts the process.
[[noreturn]] void report_fault(std::string_view message);

// warp.cpp

Thread* join_warp_sync(LaneMask mask);
Thread* join_vote(LaneMask mask, bool predicate);
Thread* join_shuffle(LaneMask mask, std::uint64_t value, int source_lane);
/// Lets all other threads run. `address` is what the thread polls, or null.
Thread* suspend_polling(const void* address);
std::uint64_t read_global_timer();
unsigned read_cycle_counter();

// block.cpp

inline constexpr int kAllLiveThreads = 0;
inline constexpr int kClusterBarrier = 16;

Thread* join_barrier(BarrierArrival arrival, bool predicate);
Thread* suspend_until_grid_dependency();
void launch_dependent_grid();
void claim_static_shared_memory(std::byte* begin, std::byte* end);
std::byte* get_dynamic_shared_memory();
SharedAddress get_shared_address(const void* pointer);

// async_copies.cpp

void initialize_mbarrier(SharedAddress barrier, int arrival_count);
void arrive_mbarrier_expecting(SharedAddress barrier, int bytes);
void arrive_cluster_mbarrier(SharedAddress barrier, int cluster_rank);
void arrive_mbarrier_after_copies(SharedAddress barrier);
Thread* suspend_until_phase(SharedAddress barrier, int parity);
void copy_async(SharedAddress target, const void* source, int valid_bytes = 16);
void wait_for_async_copies();
void check_bulk_source(const void* source, int bytes);
void copy_bulk(SharedAddress target, const void* source, int bytes, SharedAddress barrier);
void copy_box(SharedAddress target, const CUtensorMap& map, int row, int column, SharedAddress barrier);
void multicast_box(SharedAddress target, const CUtensorMap& map, int row, int column, SharedAddress barrier,
                   std::uint16_t cluster_mask);

// tensor_cores.cpp

/// The result is in `Warp::fragments`.
Thread* join_matrix_load(SharedAddress row, bool is_transposed);
Thread* join_mma(bool is_f16, float* accumulators, const Fragment& a, std::uint32_t b0, std::uint32_t b1);
/// `a` is null if the operands have a descriptor for it.
void issue_wgmma(const WgmmaOperands& operands, float* accumulators, const Fragment* a);
Thread* join_wgmma_wait(int max_pending_group_count);

/// Switches to `next`, and on resumption returns the current lane's result of the collective.
RANKWISE_INLINE std::uint64_t await_result(Thread* next) {
  switch_to(next);
  return current_thread->warp->results[current_thread->lane];
}

RANKWISE_INLINE void yield_thread() { switch_to(suspend_polling(nullptr)); }
RANKWISE_INLINE void sync_warp(LaneMask mask) { switch_to(join_warp_sync(mask)); }
RANKWISE_INLINE LaneMask vote(LaneMask mask, bool predicate) { return await_result(join_vote(mask, predicate)); }

RANKWISE_INLINE std::uint64_t shuffle(LaneMask mask, std::uint64_t value, int source_lane) {
  return await_result(join_shuffle(mask, value, source_lane));
}

/// Returns the number of threads whose `predicate` is true.
RANKWISE_INLINE int sync_barrier(int barrier, int thread_count, bool predicate) {
  return static_cast<int>(await_result(join_barrier({barrier, thread_count, true}, predicate)));
}

}  // namespace rankwise::emulator
