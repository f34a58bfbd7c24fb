// An 8-bit GEMM by cuBLASLt, for GPUs and shapes that the tiled kernel does not take. cuBLASLt needs row-major codes
// and gives unscaled sums, so a kernel copies the codes before it, and another applies the scales and the epilogue.

#include <algorithm>
#include <variant>
#include <vector>

#include "kernels/cuda/gemm/blas.hpp"
#include "kernels/cuda/gemm/epilogue.cuh"
#include "kernels/cuda/gemm/gemm.hpp"
#include "kernels/cuda/gemm/weights.hpp"

namespace rankwise::cuda {
namespace {

constexpr int kByteTileChunks = kQuantizedTileColumns / kChunkBytes;
constexpr int kCopiedTilesPerBlock = 8;
constexpr int kScaleThreads = 256;
constexpr int kSumsPerThread = 4;
/// A GEMM with more sums is split by rows.
constexpr Index kMaxSumCount = 32 << 20;

/// The grid is [strips, groups of tiles]. Chunks keep their order of columns, which a quantized input also has.
__global__ void __launch_bounds__(kStripRows* kByteTileChunks)
    copy_codes_kernel(const __grid_constant__ QuantizedMatrix weight, uint4* target) {
  chain_grid_dependency();
  const auto row = static_cast<int>(blockIdx.x * kStripRows + threadIdx.x / kByteTileChunks);
  const auto chunk = static_cast<int>(threadIdx.x % kByteTileChunks);
  uint4 codes[kCopiedTilesPerBlock] = {};
  const auto for_each_tile = [&](const auto& visit) {
#pragma unroll
    for (int i = 0; i < kCopiedTilesPerBlock; ++i) {
      const int tile = static_cast<int>(blockIdx.y) * kCopiedTilesPerBlock + i;
      if (tile < weight.get_tiles_per_strip()) visit(codes[i], tile);
    }
  };
  for_each_tile([&](uint4& words, int tile) { words = *reinterpret_cast<uint4*>(weight.get_chunk(row, tile, chunk)); });
  for_each_tile([&](const uint4& words, int tile) {
    target[(Index{row} * weight.get_tiles_per_strip() + tile) * kByteTileChunks + chunk] = words;
  });
}

/// The grid is [rows of `gemm`, groups of columns].
template <class T>
__global__ void __launch_bounds__(kScaleThreads)
    scale_sums_kernel(ByteGemm gemm, int first_token, const float* token_scales, const float* row_scales,
                      const __grid_constant__ DeviceEpilogue epilogue) {
  chain_grid_dependency();
  const int token = first_token + static_cast<int>(blockIdx.x);
  const auto column = static_cast<int>(blockIdx.y * kScaleThreads + threadIdx.x) * kSumsPerThread;
  if (column >= epilogue.get_width()) return;
  Floats<kSumsPerThread> y =
      load<kSumsPerThread>(static_cast<const float*>(gemm.sums) + blockIdx.x * gemm.output_size + column);
  const Floats<kSumsPerThread> scales = load<kSumsPerThread>(row_scales + column);
#pragma unroll
  for (int i = 0; i < kSumsPerThread; ++i) {
    if (gemm.encoding == WeightEncoding::int8) y.values[i] = static_cast<float>(__float_as_int(y.values[i]));
    y.values[i] *= scales.values[i] * token_scales[token];
  }
  epilogue.finish<T>(epilogue.prepare<T, kSumsPerThread>(token, column), y);
}

}  // namespace

bool try_byte_gemm(CudaStream& stream, Blas& blas, const LinearOp& op) {
  const QuantizedMatrix& weight = DeviceWeight::get_quantized_matrix(*op.weight);
  const Index token_count = op.input.row_count;
  ByteGemm gemm{.encoding = weight.encoding,
                .output_size = round_up(weight.row_count, kStripRows),
                .depth = round_up(weight.column_count, kQuantizedTileColumns)};
  if (!op.weight->get_format().allows_quantized_input || weight.slot_count > 0 || token_count <= kMaxStreamedRows ||
      std::holds_alternative<FixedPointEpilogue>(op.epilogue) || !supports_streaming_gemm(op, true) ||
      gemm.output_size * gemm.depth > DeviceWeight::get_matrix(*op.weight).get_byte_count()) {
    return false;
  }
  const Index part_count = ceil_div(token_count * gemm.output_size, kMaxSumCount);
  std::vector<Range> parts;
  for (Index i = 0; i < part_count; ++i) {
    gemm.row_count = parts.emplace_back(partition_evenly(token_count, i, part_count)).size();
    if (!blas.supports(gemm)) return false;
  }

  if (op.prologue) add_norm(stream, *op.prologue);
  const QuantizedInput input = quantize_input(
      stream, op.input, weight.encoding, ceil_div(token_count, part_count) * gemm.output_size * Index{sizeof(float)});
  auto* const codes =
      reinterpret_cast<uint4*>(static_cast<const DeviceWeight&>(*op.weight).get_dequantization_buffer());
  launch(stream, copy_codes_kernel,
         {dim3(weight.get_strip_count(), ceil_div(weight.get_tiles_per_strip(), kCopiedTilesPerBlock)),
          kStripRows * kByteTileChunks},
         weight, codes);
  gemm.weight = codes;
  gemm.sums = input.extra_scratch;
  for (const Range tokens : parts) {
    gemm.input = input.code_pairs.get_row(tokens.begin);
    gemm.row_count = tokens.size();
    blas.multiply(gemm);
    dispatch_half_type(op.input.type, [&]<class T>(T) {
      launch(stream, scale_sums_kernel<T>,
             {dim3(tokens.size(), ceil_div(weight.row_count, kScaleThreads * kSumsPerThread)), kScaleThreads}, gemm,
             static_cast<int>(tokens.begin), input.scales, weight.row_scales, DeviceEpilogue(op));
    });
  }
  return true;
}

}  // namespace rankwise::cuda
