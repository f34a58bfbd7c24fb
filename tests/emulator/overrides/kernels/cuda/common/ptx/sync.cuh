#pragma once

// Emulates src/kernels/cuda/common/ptx/sync.cuh, which documents each function.

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace rankwise::cuda {

inline constexpr bool kCompilingForHopper = true;

using emulator::SharedAddress;

using emulator::arrive_cluster_mbarrier;
using emulator::arrive_mbarrier_expecting;
using emulator::get_dynamic_shared_memory;
using emulator::get_shared_address;
using emulator::initialize_mbarrier;
using emulator::launch_dependent_grid;
using emulator::read_cycle_counter;
using emulator::read_global_timer;

RANKWISE_INLINE void wait_for_grid_dependency() { emulator::switch_to(emulator::suspend_until_grid_dependency()); }

RANKWISE_INLINE void sync_named_barrier(int barrier, int thread_count) {
  emulator::sync_barrier(barrier, thread_count, false);
}

RANKWISE_INLINE void arrive_named_barrier(int barrier, int thread_count) {
  emulator::switch_to(emulator::join_barrier({barrier, thread_count, false}, false));
}

inline void arrive_mbarrier(SharedAddress barrier) { arrive_mbarrier_expecting(barrier, 0); }

RANKWISE_INLINE void wait_for_mbarrier(SharedAddress barrier, int parity) {
  emulator::switch_to(emulator::suspend_until_phase(barrier, parity));
}

template <class T>
void pin_register(T& /*value*/) {}

RANKWISE_INLINE bool elect_one() {
  __syncwarp();
  return emulator::current_thread->lane == 0;
}

RANKWISE_INLINE void sync_cluster() {
  emulator::sync_barrier(emulator::kClusterBarrier, emulator::kAllLiveThreads, false);
}

}  // namespace rankwise::cuda
