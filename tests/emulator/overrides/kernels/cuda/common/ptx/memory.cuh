#pragma once

// Emulates src/kernels/cuda/common/ptx/memory.cuh, which documents each function.

#include <cuda.h>

#include "kernels/cuda/common/ptx/sync.cuh"

namespace rankwise::cuda {

using CachePolicy = std::uint64_t;

inline CachePolicy make_evict_first_policy() { return 0; }
inline CachePolicy make_evict_normal_policy() { return 0; }

using emulator::arrive_mbarrier_after_copies;
using emulator::copy_async;
using emulator::multicast_box;
using emulator::wait_for_async_copies;

enum class Scope : std::uint8_t { gpu, system };

template <Scope kScope, class Words>
void store_relaxed(Words* target, Words words) {
  *target = words;
  ++emulator::progress_count;
}

/// Yields, because the caller may be polling for another block's store.
template <Scope kScope, class Words>
RANKWISE_INLINE void load_relaxed_if(bool enabled, const Words* source, Words& words) {
  if (!enabled) return;
  words = *source;
  emulator::switch_to(emulator::suspend_polling(source));
}

inline void copy_bulk(SharedAddress target, const void* source, int bytes, SharedAddress barrier,
                      CachePolicy /*policy*/) {
  emulator::copy_bulk(target, source, bytes, barrier);
}

inline void copy_box(SharedAddress target, const CUtensorMap& map, int row, int column, SharedAddress barrier,
                     CachePolicy /*policy*/) {
  emulator::copy_box(target, map, row, column, barrier);
}

inline void prefetch_tensor_map(const CUtensorMap& /*map*/) {}
inline void fence_async_proxy() {}

}  // namespace rankwise::cuda
