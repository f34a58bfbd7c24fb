#pragma once

// The arithmetic of QK norms and of RoPE.

#include "kernels/cuda/common/device.cuh"

namespace rankwise::cuda {

/// A warp's lanes call this together.
template <class T>
__device__ float compute_mean_square(const T* head, int size) {
  float sum = 0;
#pragma unroll 4
  for (int column = 2 * get_lane_index(); column < size; column += 2 * kWarpSize) {
    const Floats<2> pair = load<2>(head + column);
    sum += pair.values[0] * pair.values[0] + pair.values[1] * pair.values[1];
  }
  return reduce_lanes(sum, Sum{}) / static_cast<float>(size);
}

/// See `RopeCosSinOp`.
__device__ inline Floats<2> compute_cos_sin(int position, float frequency, float scale) {
  float sine = 0;
  float cosine = 0;
  sincosf(static_cast<float>(position) * frequency, &sine, &cosine);
  return {{scale * cosine, scale * sine}};
}

/// Multiplies in place. The fused multiply-adds are explicit, so that every kernel rounds identically.
__device__ inline void multiply_complex(float* pair, const float* factor) {
  const float real = pair[0];
  pair[0] = fmaf(real, factor[0], -(pair[1] * factor[1]));
  pair[1] = fmaf(real, factor[1], pair[1] * factor[0]);
}

}  // namespace rankwise::cuda
