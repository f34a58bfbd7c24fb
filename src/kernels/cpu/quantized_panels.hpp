#pragma once

// The operands of the GEMM kernels for quantized weights.

#include <cstdint>
#include <vector>

#include "kernels/cpu/panels.hpp"
#include "kernels/weight.hpp"

namespace rankwise::cpu {

/// The parameters of an encoding's integer GEMM.
struct IntegerTraits {
  Index input_bytes;       ///< The size of a quantized input element.
  Index columns_per_step;  ///< A group's column count is padded to a multiple of this.
  Index max_block_size;    ///< Bounds the integer sums: 16-bit lanes for 4-bit codes, and 32-bit lanes for int8.
};

/// `encoding` is int8, int4 or fp4_e2m1.
constexpr IntegerTraits get_integer_traits(WeightEncoding encoding) {
  if (encoding == WeightEncoding::int8) return {2, 2, 256};
  return {1, 8, encoding == WeightEncoding::int4 ? 32 : 16};
}

/// Adjacent stored columns of one group, whose inputs are quantized with one scale for each row.
struct InputBlock {
  std::int32_t size = 0;
  std::int32_t group = 0;
};

/// In a quantized input row, this precedes the integers of each block.
struct InputBlockHeader {
  float scale = 0;
  float sum = 0;  ///< Of the block's integers, times `scale`.
};

/// A quantized weight. Byte i of a 4-bit step holds column i in its low nibble, and column i + 4 in its high nibble.
struct QuantizedPanels {
  WeightEncoding encoding = WeightEncoding::int8;
  ScaleType scale_type = ScaleType::f32;
  Panels codes;        ///< [rows, bytes]
  Panels scales;       ///< [rows, groups]
  Panels zero_points;  ///< [rows, groups], or no columns.
  Panels row_scales;   ///< f32 [rows, 1], or no columns.
  /// For the integer GEMM only: a partition of the stored columns.
  std::vector<InputBlock> blocks;
  /// For the integer GEMM only. If positive, a second row at this offset in each input row holds its rounding errors.
  Index residual_offset = 0;
  /// For 4-bit codes in the floating-point GEMM only.
  std::vector<std::int32_t> column_groups;
};

/// output = start + left weightᵀ, for one panel. A row's result does not depend on the other rows.
struct IntegerGemmParams {
  const QuantizedPanels* weight = nullptr;
  Index panel = 0;
  Index row_count = 0;
  Strided<const std::byte> left;  ///< Rows from `Simd::quantize_row`.
  const float* start = nullptr;   ///< Optional: `kPanelRows` values.
  float* output = nullptr;        ///< [row_count, kPanelRows]
};

}  // namespace rankwise::cpu
