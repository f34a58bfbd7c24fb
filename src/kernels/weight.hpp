#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "core/matrix.hpp"

namespace rankwise {

/// A dense weight has the backend's dtype. The other encodings have a code of 8 or 4 bits for each element.
enum class WeightEncoding : std::uint8_t { dense, fp8_e4m3, int8, int4, fp4_e2m1 };

/// The zero point of an `int4` weight that stores none.
inline constexpr int kSymmetricZeroPoint = 8;

/// `encoding` is not `dense`.
constexpr int get_code_bits(WeightEncoding encoding) {
  return encoding == WeightEncoding::int4 || encoding == WeightEncoding::fp4_e2m1 ? 4 : 8;
}

/// Returns the value of `code` before scaling. `encoding` is not `dense`, `code` is not a NaN, and a 4-bit code is less
/// than 16. Only `int4` has a zero point.
constexpr float decode_weight(WeightEncoding encoding, std::uint8_t code, int zero_point = kSymmetricZeroPoint) {
  if (encoding == WeightEncoding::int8) return static_cast<std::int8_t>(code);
  if (encoding == WeightEncoding::int4) return static_cast<float>(code - zero_point);
  if (encoding == WeightEncoding::fp4_e2m1) {
    constexpr std::uint32_t kDoubledMagnitudes = 0xC8643210;  // Nibble i is twice the value of code i.
    return static_cast<float>(kDoubledMagnitudes >> (code & 7U) * 4 & 15U) * ((code & 8U) != 0 ? -0.5F : 0.5F);
  }
  // Aligns the sign, exponent and mantissa with those of f32, and corrects the exponent's bias from 127 to 7.
  return std::bit_cast<float>((code & 0x80U) << 24 | (code & 0x7FU) << 20) * 0x1p120F;
}

constexpr bool is_fp8_nan(std::byte code) { return (code & std::byte{0x7F}) == std::byte{0x7F}; }

/// A type that represents every group scale of a weight exactly.
enum class ScaleType : std::uint8_t { f32, f16, bf16, fp8_e4m3, e8m0 };

constexpr Index get_scale_size(ScaleType type) {
  if (type == ScaleType::f32) return 4;
  return type == ScaleType::f16 || type == ScaleType::bf16 ? 2 : 1;
}

/// Returns the value of a one-byte scale. The `e8m0` code 0 is read as zero instead of 2^-127, which is subnormal.
constexpr float decode_byte_scale(ScaleType type, std::uint8_t code) {
  if (type == ScaleType::e8m0) return std::bit_cast<float>(std::uint32_t{code} << 23);
  return decode_weight(WeightEncoding::fp8_e4m3, code);
}

/// Returns the E4M3 code nearest to `value`. Ties go to even, and larger magnitudes saturate: only NaN gives NaN.
constexpr std::uint8_t encode_fp8(float value) {
  constexpr float kMinNormal = 0x1p-6F;
  constexpr float kSubnormalBias = 0x1p14F;  // Its unit in the last place is that of a subnormal code, 2^-9.
  constexpr std::uint32_t kMaxCode = 0x7E;
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7FFFFFFFU;
  if (magnitude > 0x7F800000U) return kMaxCode + 1;
  const std::uint32_t normal = ((magnitude + 0x7FFFFU + (magnitude >> 20 & 1U)) >> 20) - (120U << 3);
  const std::uint32_t subnormal = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + kSubnormalBias) & 15U;
  const std::uint32_t code = magnitude < std::bit_cast<std::uint32_t>(kMinNormal) ? subnormal : normal;
  return static_cast<std::uint8_t>((bits >> 24 & 0x80U) | (code < kMaxCode ? code : kMaxCode));
}

/// Writes `scales`, which `type` represents exactly, to `target` as values of `get_scale_size(type)` bytes.
void encode_scales(std::span<const float> scales, ScaleType type, std::byte* target);

/// How a weight is stored. An element of a quantized weight is its decoded code times the scale of its row and column
/// group, times its row scale if there are row scales. Every field but the groups is the same at any tp_size.
struct WeightFormat {
  WeightEncoding encoding = WeightEncoding::dense;
  /// The first column of each group, strictly ascending from 0. Widths may differ, so a shard may split a group.
  std::vector<Index> group_starts{0};
  /// `f32` with 8-bit codes; `f32`, `f16` or `bf16` with `int4`; `fp8_e4m3` or `e8m0` with `fp4_e2m1`.
  ScaleType scale_type = ScaleType::f32;
  /// For `int4` only: each scale has a zero point from 0 to 15.
  bool has_zero_points = false;
  /// For `int4` only: if not empty, groups are not contiguous (activation order). It holds the group of each column,
  /// and `group_starts` is unused.
  std::vector<std::int32_t> column_groups;
  /// For 8-bit codes only: a GEMM may quantize its input to `encoding`, unless the backend's dtype is f32.
  bool allows_quantized_input = false;

  bool operator==(const WeightFormat&) const = default;

  bool is_quantized() const { return encoding != WeightEncoding::dense; }
  bool has_row_scales() const { return scale_type == ScaleType::fp8_e4m3; }
  bool has_contiguous_groups() const { return column_groups.empty(); }
  /// This takes linear time unless the groups are contiguous.
  Index get_group_count() const;
  /// The groups are contiguous.
  Range get_group_columns(Index group, Index column_count) const {
    return {group_starts[group], group + 1 < std::ssize(group_starts) ? group_starts[group + 1] : column_count};
  }
  /// Returns the group of each column, whether or not the groups are contiguous.
  std::vector<std::int32_t> list_column_groups(Index column_count) const;
  /// Returns true if the group changes only at multiples of `alignment` columns, and the groups are contiguous.
  bool has_aligned_groups(Index alignment) const;
  /// Returns the size of a weight without padding, on a backend of `dtype`.
  Index get_byte_count(Index row_count, Index column_count, DType dtype) const;
  /// Throws unless the fields meet their requirements for a weight of `column_count` columns.
  void validate(Index column_count) const;
};

/// Rows of a quantized weight in host memory, unpacked. A backend packs them into its own layout.
struct QuantizedRows {
  std::span<const std::byte> codes;           ///< [rows, columns]. A 4-bit code is the low nibble of its byte.
  std::span<const float> scales;              ///< [rows, groups]. A scale may be zero or negative.
  std::span<const std::uint8_t> zero_points;  ///< [rows, groups], if the format has zero points.
  std::span<const float> row_scales;          ///< [rows], if the format has row scales.
};

/// A [row_count, column_count] matrix in a backend-specific layout. Either extent may be zero.
///
/// The `write_` functions take host memory, which may be reused as soon as they return. Source row i becomes row
/// `targets[i]`. Threads may write different rows concurrently.
class Weight {
 public:
  Weight(Index row_count, Index column_count, WeightFormat format = {})
      : row_count_(row_count), column_count_(column_count), format_(std::move(format)) {}
  Weight(const Weight&) = delete;
  Weight& operator=(const Weight&) = delete;
  virtual ~Weight() = default;

  Index get_row_count() const { return row_count_; }
  Index get_column_count() const { return column_count_; }
  const WeightFormat& get_format() const { return format_; }

  /// For a dense weight. `source` has the backend's dtype.
  void write_rows(const Matrix& source, std::span<const std::int32_t> targets);
  /// For a quantized weight. Throws if a code is NaN.
  void write_quantized_rows(const QuantizedRows& source, std::span<const std::int32_t> targets);

 private:
  /// These receive validated, non-empty arguments.
  virtual void store_rows(const Matrix& source, std::span<const std::int32_t> targets) = 0;
  virtual void store_quantized_rows(const QuantizedRows& source, std::span<const std::int32_t> targets) = 0;

  Index row_count_;
  Index column_count_;
  WeightFormat format_;
};

}  // namespace rankwise
