#pragma once

// What every kernel uses: launching, element types, vector loads and reductions.

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/common/launches.hpp"
#include "kernels/cuda/common/ptx/math.cuh"
#include "kernels/cuda/common/ptx/memory.cuh"

namespace rankwise::cuda {

using bf16 = __nv_bfloat16;

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = ~0U;

/// Launches a kernel that calls `wait_for_grid_dependency` before it accesses memory that an earlier kernel may use.
template <class... Parameters>
void launch(CudaStream& stream, void (*kernel)(Parameters...), const Grid& grid,
            const std::type_identity_t<Parameters>&... arguments) {
  const cudaLaunchConfig_t config = stream.configure_launch(reinterpret_cast<const void*>(kernel), grid);
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "cudaLaunchKernelEx");
}

/// Launches a kernel that starts after all earlier work on `stream` has finished.
template <class... Parameters>
void launch_without_pdl(cudaStream_t stream, void (*kernel)(Parameters...), const Grid& grid,
                        const std::type_identity_t<Parameters>&... arguments) {
  const cudaLaunchConfig_t config{.gridDim = grid.blocks, .blockDim = dim3(grid.thread_count), .stream = stream};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "cudaLaunchKernelEx");
}

__device__ inline int get_lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }

/// Returns lane 0's value, which the compiler then knows to be warp-uniform.
template <class T>
__device__ T make_warp_uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

__device__ inline int get_warp_index() { return make_warp_uniform(static_cast<int>(threadIdx.x) / kWarpSize); }

/// For a kernel with nothing to prefetch: lets the next grid launch, and waits for the previous one.
__device__ inline void chain_grid_dependency() {
  launch_dependent_grid();
  wait_for_grid_dependency();
}

/// Loads every cache line of a kernel parameter, whose first access in each launch misses the constant cache.
template <class Parameter>
__device__ void prefetch_parameter(const Parameter& parameter) {
  constexpr int kLine = 64;
  int folded = 0;
#pragma unroll
  for (int at = 0; at < sizeof(Parameter); at += kLine) folded |= reinterpret_cast<const int*>(&parameter)[at / 4];
  if (folded == 0x5EED5EED) __nanosleep(1);  // Keeps the compiler from removing the loads.
}

/// Calls `use(T{})` with the element type of a 16-bit dtype.
template <class Use>
void dispatch_half_type(DType type, const Use& use) {
  if (type == DType::f16) return use(half{});
  use(bf16{});
}

template <class Use>
void dispatch_type(DType type, const Use& use) {
  switch (type) {
    case DType::f32: return use(float{});
    case DType::f16:
    case DType::bf16: return dispatch_half_type(type, use);
  }
}

template <int kCount>
struct alignas(std::min(16, 4 * kCount)) Floats {
  float values[kCount];
};

/// An even number of values in their memory format. As words, they stay packed in registers until they are used.
template <class T, int kCount>
struct alignas(std::min<int>(16, sizeof(T) * kCount)) Packed {
  std::uint32_t words[sizeof(T) * kCount / 4];

  __device__ Floats<kCount> unpack() const {
    Floats<kCount> floats;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const std::uint32_t word = words[i * sizeof(T) / 4];
      if constexpr (std::is_same_v<T, half>) {
        floats.values[i] = __half2float(__ushort_as_half(i % 2 == 0 ? word : word >> 16));
      } else if constexpr (std::is_same_v<T, bf16>) {
        floats.values[i] = __uint_as_float(i % 2 == 0 ? word << 16 : word & 0xFFFF0000);
      } else {
        floats.values[i] = __uint_as_float(word);
      }
    }
    return floats;
  }
};

template <class T, int kCount>
__device__ Packed<T, kCount> pack_values(const Floats<kCount>& floats) {
  Packed<T, kCount> packed;
#pragma unroll
  for (int i = 0; i < sizeof(T) * kCount / 4; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      packed.words[i] = __float_as_uint(floats.values[i]);
    } else {
      packed.words[i] = pack_pair<T>(floats.values[2 * i], floats.values[2 * i + 1]);
    }
  }
  return packed;
}

/// Here and below, pointers are aligned to the size of `kCount` values, or to 16 bytes.
template <int kCount, class T>
__device__ Packed<T, kCount> load_packed(const T* source) {
  return *reinterpret_cast<const Packed<T, kCount>*>(source);
}

/// Reads the first `valid` values, and gives zeros for the rest.
template <int kCount, class T>
__device__ Floats<kCount> load(const T* source, int valid = kCount) {
  if (valid >= kCount) return load_packed<kCount>(source).unpack();
  Floats<kCount> floats;
#pragma unroll
  for (int i = 0; i < kCount; ++i) floats.values[i] = i < valid ? static_cast<float>(source[i]) : 0;
  return floats;
}

template <class T, int kCount>
__device__ void store(T* target, const Floats<kCount>& floats, int valid = kCount) {
  if (valid < kCount || kCount == 1) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < valid) target[i] = static_cast<T>(floats.values[i]);
    }
  } else if constexpr (kCount > 1) {
    *reinterpret_cast<Packed<T, kCount>*>(target) = pack_values<T>(floats);
  }
}

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return max(a, b);
  }
};

/// Returns the reduction over each aligned group of `kLanes` lanes, in all of them.
template <int kLanes = kWarpSize, class T, class Combine>
__device__ T reduce_lanes(T value, Combine combine) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

/// Returns the reduction over the block's first `threads` threads, in all of them. `slots` holds one value per warp,
/// and must not be reused before another barrier.
template <class T, class Combine>
__device__ T reduce_threads(T value, Combine combine, T* slots, int threads) {
  value = reduce_lanes(value, combine);
  if (get_lane_index() == 0) slots[threadIdx.x / kWarpSize] = value;
  sync_named_barrier(1, threads);
  value = slots[0];
#pragma unroll 8
  for (int warp = 1; warp < threads / kWarpSize; ++warp) value = combine(value, slots[warp]);
  return value;
}

}  // namespace rankwise::cuda
