#pragma once

// PTX for synchronization: between grids, within a cluster, and within a block.

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace rankwise::cuda {

/// True in the compiler pass for sm_90a, which has WGMMA.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
inline constexpr bool kCompilingForHopper = true;
#else
inline constexpr bool kCompilingForHopper = false;
#endif

/// A byte offset in the block's shared memory.
using SharedAddress = std::uint32_t;

__device__ inline SharedAddress get_shared_address(const void* pointer) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(pointer));
}

/// Returns the block's dynamic shared memory, which is aligned to 1024 bytes.
__device__ inline std::byte* get_dynamic_shared_memory() {
  extern __shared__ __align__(1024) std::byte dynamic_shared_memory[];
  return dynamic_shared_memory;
}

/// Programmatic dependent launch (PDL): allows the next grid to start, and to prefetch, while this one runs.
__device__ inline void launch_dependent_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Waits until the previous grid has finished. Every block must call it, so that the dependency is transitive.
__device__ inline void wait_for_grid_dependency() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Synchronizes `thread_count` threads of a block. Barrier 0 is __syncthreads.
__device__ inline void sync_named_barrier(int barrier, int thread_count) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(thread_count) : "memory");
}

/// Arrives at a named barrier without waiting.
__device__ inline void arrive_named_barrier(int barrier, int thread_count) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(thread_count) : "memory");
}

__device__ inline void initialize_mbarrier(SharedAddress barrier, int arrival_count) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrival_count) : "memory");
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}

__device__ inline void arrive_mbarrier(SharedAddress barrier) {
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(barrier) : "memory");
}

/// Waits for the end of the phase with this parity. The first phase has parity 0.
__device__ inline void wait_for_mbarrier(SharedAddress barrier, int parity) {
#if __CUDA_ARCH__ >= 900
#define RANKWISE_POLL "mbarrier.try_wait"
#else
#define RANKWISE_POLL "mbarrier.test_wait"
#endif
  asm volatile("{ .reg .pred done; again: " RANKWISE_POLL
               ".parity.shared.b64 done, [%0], %1; @!done bra again; }" ::"r"(barrier),
               "r"(parity)
               : "memory");
#undef RANKWISE_POLL
}

/// Returns a nanosecond counter that all SMs share.
__device__ inline std::uint64_t read_global_timer() {
  std::uint64_t nanoseconds = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

/// Returns this SM's cycle counter.
__device__ inline unsigned read_cycle_counter() { return static_cast<unsigned>(clock()); }

/// Forces the compiler to compute `value` before this point, and to assume that it changes here.
template <class T>
__device__ void pin_register(T& value) {
  if constexpr (std::is_same_v<T, float>) {
    asm volatile("" : "+f"(value)::"memory");
  } else if constexpr (sizeof(T) == 4) {
    asm volatile("" : "+r"(value));
  } else {
    asm volatile("" : "+l"(value));
  }
}

// The remaining instructions need Hopper.

/// Returns true in one lane of a converged warp. The compiler then issues TMA instructions without a loop over lanes.
__device__ inline bool elect_one() {
  unsigned elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

/// Arrives, and makes the phase also wait for `bytes` of TMA copies.
__device__ inline void arrive_mbarrier_expecting(SharedAddress barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

/// Arrives at the mbarrier with this address in the cluster's block `cluster_rank`.
__device__ inline void arrive_cluster_mbarrier(SharedAddress barrier, int cluster_rank) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
      " mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier),
      "r"(cluster_rank)
      : "memory");
}

/// Synchronizes all threads of the cluster that have not exited.
__device__ inline void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

}  // namespace rankwise::cuda
