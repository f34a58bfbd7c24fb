#pragma once

// Device access to `FixedPointSums`.

#include "kernels/cuda/common/device.cuh"

namespace rankwise::cuda {

using FixedPointWord = unsigned long long;  // The type of atomicAdd.

__device__ inline bool is_out_of_range(float block) { return !(fabsf(block) < kFixedPointBound); }
__device__ inline FixedPointWord to_fixed_point(float block) { return __float2ll_rz(block * kFixedPointScale); }
__device__ inline FixedPointWord* get_sum_address(const FixedPointSums& sums, int row, int column) {
  return reinterpret_cast<FixedPointWord*>(sums.get_row(row)) + column;
}
__device__ inline void flag_overflow(const FixedPointSums& sums, int row, int column) {
  sums.get_overflow_flags(row)[column / FixedPointSums::kGroupSize] = 1;
}

/// Zeroes each row from word `first` on.
void zero_sums(CudaStream& stream, const FixedPointSums& sums, Index first);

}  // namespace rankwise::cuda
