#pragma once

// Reads any elements of a quantized weight, in any format, from global memory.

#include "kernels/cuda/common/device.cuh"
#include "kernels/cuda/gemm/quantized_matrix.hpp"

namespace rankwise::cuda {

/// Returns element `index` of an array of `type`.
__device__ inline float load_scale(ScaleType type, const std::byte* scales, int index) {
  if (type == ScaleType::f32) return reinterpret_cast<const float*>(scales)[index];
  if (type == ScaleType::f16) return static_cast<float>(reinterpret_cast<const half*>(scales)[index]);
  if (type == ScaleType::bf16) return static_cast<float>(reinterpret_cast<const bf16*>(scales)[index]);
  return decode_byte_scale(type, static_cast<std::uint8_t>(scales[index]));
}

class QuantizedRow {
 public:
  __device__ QuantizedRow(const QuantizedMatrix& matrix, int row)
      : matrix_(matrix), row_(row), row_scale_(matrix.row_scales == nullptr ? 1 : matrix.row_scales[row]) {}

  /// Returns `kCount` elements, at most 8, from `column`, which is a multiple of `kCount`.
  template <int kCount>
  __device__ Floats<kCount> load_elements(int column) const {
    if (matrix_.stored_columns == nullptr) return load_stored_elements<kCount>(column);
    Floats<kCount> elements;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int stored_column = matrix_.stored_columns[column + i];
      const Floats<2> pair = decode_elements<WeightEncoding::int4, 2>(stored_column & ~1);
      elements.values[i] = stored_column % 2 == 0 ? pair.values[0] : pair.values[1];
    }
    return elements;
  }

 private:
  struct Group {
    float scale;
    int zero_point;
  };

  template <int kCount>
  __device__ Floats<kCount> load_stored_elements(int column) const {
    switch (matrix_.encoding) {
      case WeightEncoding::int8: return decode_elements<WeightEncoding::int8, kCount>(column);
      case WeightEncoding::int4: return decode_elements<WeightEncoding::int4, kCount>(column);
      case WeightEncoding::fp4_e2m1: return decode_elements<WeightEncoding::fp4_e2m1, kCount>(column);
      default: return decode_elements<WeightEncoding::fp8_e4m3, kCount>(column);
    }
  }

  __device__ Group load_group(int column) const {
    if (matrix_.slot_count == 0) return {row_scale_, kSymmetricZeroPoint};
    const std::byte* const slot =
        matrix_.get_slot(row_ / kStripRows,
                         matrix_.is_streamable() ? column >> matrix_.slot_columns_log2 : matrix_.column_slots[column]);
    const int index = QuantizedMatrix::get_index_in_slot(row_);
    return {load_scale(matrix_.scale_type, slot, index) * row_scale_,
            matrix_.has_zero_points ? static_cast<int>(slot[matrix_.get_zero_point_offset() + index])
                                    : kSymmetricZeroPoint};
  }

  template <WeightEncoding kEncoding, int kCount>
  __device__ Floats<kCount> decode_elements(unsigned column) const {
    constexpr int kBits = get_code_bits(kEncoding);
    constexpr int kChunkColumns = 8 * kChunkBytes / kBits;
    const std::byte* const chunk =
        matrix_.get_chunk(row_, column / kQuantizedTileColumns, column % kQuantizedTileColumns / kChunkColumns);
    const auto codes = load_packed<kCount>(reinterpret_cast<const std::uint16_t*>(chunk) + column % kChunkWords);
    const unsigned shift = column % kChunkColumns / kChunkWords * kBits;
    Group group = load_group(column);
    Floats<kCount> elements;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i > 0 && !matrix_.is_streamable()) group = load_group(column + i);
      const auto code = static_cast<std::uint8_t>(codes.words[i / 2] >> (i % 2 * 16 + shift) & ((1U << kBits) - 1));
      elements.values[i] = decode_weight(kEncoding, code, group.zero_point) * group.scale;
    }
    return elements;
  }

  const QuantizedMatrix& matrix_;
  int row_;
  float row_scale_;
};

}  // namespace rankwise::cuda
