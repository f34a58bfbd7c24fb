#pragma once

// Operand layouts of the tensor cores. mma.sync and WGMMA both leave a warp's 16 result rows in the same registers: a
// lane's sums[4j + 2h + c] is row lane / 4 + 8h, column 8j + 2 (lane % 4) + c.

#include "kernels/cuda/common/pipeline.cuh"

namespace rankwise::cuda {

__device__ inline int get_accumulator_row(int i) { return get_lane_index() / 4 + i / 2 % 2 * 8; }
__device__ inline int get_accumulator_column(int i) { return i / 4 * 8 + get_lane_index() % 4 * 2 + i % 2; }

/// Describes an operand made of contiguous 8 x 8 tiles, given the bytes from a tile to the next along the summed
/// axis and along the other. Adding n to the description moves the operand by 16 n bytes.
__device__ inline std::uint64_t make_tiled_descriptor(SharedAddress start, int along_sum, int across) {
  return (start & 0x3FFFF) >> 4 | static_cast<std::uint64_t>(along_sum >> 4) << 16 |
         static_cast<std::uint64_t>(across >> 4) << 32;
}

/// Describes an operand of 128-byte rows whose 16-byte chunks are swizzled, as `get_swizzled_offset` has it.
__device__ inline std::uint64_t make_swizzled_descriptor(SharedAddress start) {
  return make_tiled_descriptor(start, 16, 1024) | std::uint64_t{1} << 62;
}

__device__ inline int get_swizzled_offset(int row, int chunk) { return row * 128 + (chunk ^ row % 8) * 16; }

/// Keeps the compiler from moving accesses to a WGMMA's accumulators across this point.
template <class Sum, int kCount>
__device__ void pin_accumulators(Sum (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) pin_register(sums[i]);
}

/// With `kHopper`, waits for every WGMMA that accumulates in `sums`.
template <bool kHopper, class Sum, int kSumCount>
__device__ void wait_for_sums(Sum (&sums)[kSumCount]) {
  if constexpr (kHopper) {
    wait_for_wgmma<0>();
    pin_accumulators(sums);
  }
}

}  // namespace rankwise::cuda
