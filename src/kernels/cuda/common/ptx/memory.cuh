#pragma once

// PTX for memory access: asynchronous copies to shared memory, and relaxed accesses to global memory.

#include <cuda.h>

#include "kernels/cuda/common/ptx/sync.cuh"

namespace rankwise::cuda {

using CachePolicy = std::uint64_t;

/// For data that is read once, and should not evict other data from L2.
__device__ inline CachePolicy make_evict_first_policy() {
  CachePolicy policy = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ inline CachePolicy make_evict_normal_policy() {
  CachePolicy policy = 0;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

/// Writes 16 bytes: the first `valid_bytes` from `source`, and zeros after them.
/// It takes no cache policy, because ptxas can compile that form to an illegal instruction.
__device__ inline void copy_async(SharedAddress target, const void* source, int valid_bytes = 16) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(valid_bytes) : "memory");
}

/// Waits for this thread's `copy_async` calls.
__device__ inline void wait_for_async_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// Arrives at `barrier` when this thread's earlier `copy_async` calls are complete.
__device__ inline void arrive_mbarrier_after_copies(SharedAddress barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

/// Who must observe a relaxed access: this GPU's threads, or other GPUs' too.
enum class Scope : std::uint8_t { gpu, system };

// clang-format off
#define RANKWISE_BY_SCOPE(prefix, suffix, ...)                                       \
  if constexpr (kScope == Scope::gpu) { asm volatile(prefix ".gpu" suffix __VA_ARGS__); } \
  else { asm volatile(prefix ".sys" suffix __VA_ARGS__); }

/// `Words` is std::uint32_t or std::uint64_t, which is written atomically, or uint4, whose four words each are.
template <Scope kScope, class Words>
__device__ void store_relaxed(Words* target, Words words) {
  if constexpr (sizeof(Words) == 4) {
    RANKWISE_BY_SCOPE("st.relaxed", ".global.b32 [%0], %1;", ::"l"(target), "r"(words))
  } else if constexpr (sizeof(Words) == 8) {
    RANKWISE_BY_SCOPE("st.relaxed", ".global.b64 [%0], %1;", ::"l"(target), "l"(words))
  } else {
    RANKWISE_BY_SCOPE("st.relaxed", ".global.v4.b32 [%0], {%1, %2, %3, %4};",
                      ::"l"(target), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w))
  }
}

/// Loads std::uint64_t or uint4 `words` if `enabled`. A predicate instead of a branch keeps several loads in flight.
template <Scope kScope, class Words>
__device__ void load_relaxed_if(bool enabled, const Words* source, Words& words) {
  if constexpr (sizeof(Words) == 8) {
    RANKWISE_BY_SCOPE("{ .reg .pred p; setp.ne.s32 p, %2, 0; @p ld.relaxed", ".global.b64 %0, [%1]; }",
                      : "+l"(words) : "l"(source), "r"(int{enabled}))
  } else {
    RANKWISE_BY_SCOPE("{ .reg .pred p; setp.ne.s32 p, %5, 0; @p ld.relaxed", ".global.v4.b32 {%0, %1, %2, %3}, [%4]; }",
                      : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w) : "l"(source), "r"(int{enabled}))
  }
}
#undef RANKWISE_BY_SCOPE
// clang-format on

// The remaining instructions need Hopper's TMA. One thread issues a copy, whose bytes count towards `barrier`.

/// Copies a multiple of 16 bytes between 16-byte aligned addresses.
__device__ inline void copy_bulk(SharedAddress target, const void* source, int bytes, SharedAddress barrier,
                                 CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(target),
      "l"(source), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

/// Copies the box of `map` that starts at (`row`, `column`).
__device__ inline void copy_box(SharedAddress target, const CUtensorMap& map, int row, int column,
                                SharedAddress barrier, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(target),
      "l"(&map), "r"(column), "r"(row), "r"(barrier), "l"(policy)
      : "memory");
}

/// As `copy_box`, to the same `target` and `barrier` addresses in each block whose bit is set in `cluster_mask`.
__device__ inline void multicast_box(SharedAddress target, const CUtensorMap& map, int row, int column,
                                     SharedAddress barrier, std::uint16_t cluster_mask) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(target),
      "l"(&map), "r"(column), "r"(row), "r"(barrier), "h"(cluster_mask)
      : "memory");
}

__device__ inline void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// Makes this thread's writes to shared memory visible to WGMMA and TMA.
__device__ inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace rankwise::cuda
