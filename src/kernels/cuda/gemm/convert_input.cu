// Converts the input of a GEMM to the encoding or the column order of its quantized weight.

#include <limits>

#include "kernels/cuda/common/device.cuh"
#include "kernels/cuda/gemm/gemm.hpp"

namespace rankwise::cuda {
namespace {

constexpr int kConvertThreads = 256;
constexpr Index kScratchAlignment = 256;
constexpr int kByteChunkColumns = 2 * kChunkWords;

/// A block for each row, whose scale maps its largest magnitude to the largest code. The second pass hits the cache.
template <class T, bool kFp8>
__global__ void __launch_bounds__(kConvertThreads) quantize_input_kernel(Matrix input, QuantizedInput output) {
  constexpr float kMaxCode = kFp8 ? 448 : 127;
  __shared__ unsigned slots[kConvertThreads / kWarpSize];
  chain_grid_dependency();
  const auto for_each_chunk = [&](const auto& visit) {
    const T* const row = input.get_row<T>(blockIdx.x);
    const auto column_count = static_cast<int>(input.column_count);
#pragma unroll 2
    for (int column = static_cast<int>(threadIdx.x) * kByteChunkColumns; column < 2 * output.code_pairs.column_count;
         column += kConvertThreads * kByteChunkColumns) {
      visit(column, load<kByteChunkColumns>(row + column, column_count - column));
    }
  };

  // As an integer, a NaN exceeds every magnitude, so it reaches the output through the scale.
  unsigned max_bits = 0;
  for_each_chunk([&](int /*column*/, const Floats<kByteChunkColumns>& chunk) {
#pragma unroll
    for (const float value : chunk.values) max_bits = max(max_bits, __float_as_uint(value) & 0x7FFFFFFFU);
  });
  const float scale = __uint_as_float(reduce_threads(max_bits, Max{}, slots, kConvertThreads)) / kMaxCode;
  if (threadIdx.x == 0) output.scales[blockIdx.x] = scale;
  const float inverse_scale = scale >= std::numeric_limits<float>::min() ? 1 / scale : 0;

  for_each_chunk([&](int column, const Floats<kByteChunkColumns>& chunk) {
    Packed<std::uint16_t, kChunkWords> codes = {};
#pragma unroll
    for (int i = 0; i < kChunkWords; ++i) {
      const float low = chunk.values[i] * inverse_scale;
      const float high = chunk.values[kChunkWords + i] * inverse_scale;
      const std::uint32_t pair =
          kFp8 ? pack_fp8_pair(low, high) : (__float2int_rn(low) & 0xFF) | (__float2int_rn(high) & 0xFF) << 8;
      codes.words[i / 2] |= pair << i % 2 * 16;
    }
    *reinterpret_cast<decltype(codes)*>(output.code_pairs.get_row(blockIdx.x) + column) = codes;
  });
}

/// The grid is [rows, groups of columns].
__global__ void __launch_bounds__(kConvertThreads)
    permute_columns_kernel(Matrix input, const std::int32_t* order, Matrix output) {
  launch_dependent_grid();
  const unsigned column = blockIdx.y * kConvertThreads + threadIdx.x;
  const int source_column = column < input.column_count ? order[column] : -1;
  wait_for_grid_dependency();
  if (source_column < 0) return;
  output.get_row<std::uint16_t>(blockIdx.x)[column] = input.get_row<std::uint16_t>(blockIdx.x)[source_column];
}

}  // namespace

Matrix permute_columns(CudaStream& stream, const Matrix& input, const std::int32_t* order) {
  Matrix output{nullptr, input.type, input.row_count, input.column_count, round_up(input.column_count, kRowAlignment)};
  output.data = stream.get_scratch(output.get_byte_count());
  launch(stream, permute_columns_kernel,
         {dim3(input.row_count, ceil_div(input.column_count, kConvertThreads)), kConvertThreads}, input, order, output);
  return output;
}

QuantizedInput quantize_input(CudaStream& stream, const Matrix& input, WeightEncoding encoding, Index extra_bytes) {
  const Index pair_count = round_up(input.column_count, kQuantizedTileColumns) / 2;
  Matrix code_pairs{nullptr, input.type, input.row_count, pair_count, pair_count};
  const Index scale_offset = round_up(code_pairs.get_byte_count(), kScratchAlignment);
  const Index extra_offset = scale_offset + round_up(input.row_count, kMaxTileTokens) * Index{sizeof(float)};
  std::byte* const scratch = stream.get_scratch(extra_offset + extra_bytes);
  code_pairs.data = scratch;
  const QuantizedInput output{code_pairs, reinterpret_cast<float*>(scratch + scale_offset), scratch + extra_offset};
  dispatch_half_type(input.type, [&]<class T>(T) {
    launch(stream,
           encoding == WeightEncoding::fp8_e4m3 ? quantize_input_kernel<T, true> : quantize_input_kernel<T, false>,
           {dim3(input.row_count), kConvertThreads}, input, output);
  });
  return output;
}

}  // namespace rankwise::cuda
