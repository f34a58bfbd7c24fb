#include "kernels/weight.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <functional>

#include "core/error.hpp"

namespace rankwise {
namespace {

bool is_valid_scale_type(WeightEncoding encoding, ScaleType type) {
  if (encoding == WeightEncoding::fp4_e2m1) return get_scale_size(type) == 1;
  return encoding == WeightEncoding::int4 ? get_scale_size(type) > 1 : type == ScaleType::f32;
}

}  // namespace

void encode_scales(std::span<const float> scales, ScaleType type, std::byte* target) {
  const auto convert_to = [&](DType dtype) {
    convert_elements(scales.data(), DType::f32, target, dtype, std::ssize(scales));
  };
  switch (type) {
    case ScaleType::f32: return convert_to(DType::f32);
    case ScaleType::f16: return convert_to(DType::f16);
    case ScaleType::bf16: return convert_to(DType::bf16);
    case ScaleType::fp8_e4m3:
      std::ranges::transform(scales, target, [](float scale) { return std::byte{encode_fp8(scale)}; });
      return;
    case ScaleType::e8m0:
      std::ranges::transform(scales, target, [](float scale) {
        return static_cast<std::byte>(std::bit_cast<std::uint32_t>(scale) >> 23);
      });
      return;
  }
}

Index WeightFormat::get_group_count() const {
  return has_contiguous_groups() ? std::ssize(group_starts) : std::ranges::max(column_groups) + 1;
}

std::vector<std::int32_t> WeightFormat::list_column_groups(Index column_count) const {
  if (!has_contiguous_groups()) return column_groups;
  std::vector<std::int32_t> groups;
  for (std::int32_t group = 0; group < get_group_count(); ++group) {
    groups.resize(get_group_columns(group, column_count).end, group);
  }
  return groups;
}

bool WeightFormat::has_aligned_groups(Index alignment) const {
  return has_contiguous_groups() &&
         std::ranges::all_of(group_starts, [&](Index start) { return start % alignment == 0; });
}

Index WeightFormat::get_byte_count(Index row_count, Index column_count, DType dtype) const {
  if (!is_quantized()) return row_count * column_count * get_element_size(dtype);
  const Index group_bytes = get_scale_size(scale_type) + (has_zero_points ? 1 : 0);
  const Index row_bytes = ceil_div(column_count * get_code_bits(encoding), 8) + get_group_count() * group_bytes +
                          (has_row_scales() ? get_element_size(DType::f32) : 0);
  return row_count * row_bytes + static_cast<Index>(std::span(column_groups).size_bytes());
}

void WeightFormat::validate(Index column_count) const {
  require(!group_starts.empty() && group_starts.front() == 0 &&
              group_starts.back() < std::max<Index>(1, column_count) &&
              std::ranges::adjacent_find(group_starts, std::greater_equal{}) == group_starts.end(),
          "WeightFormat: group_starts={} must be strictly ascending from 0, and less than column_count={}",
          group_starts, column_count);
  require(is_valid_scale_type(encoding, scale_type), "WeightFormat: scale_type={} is invalid for encoding={}",
          std::to_underlying(scale_type), std::to_underlying(encoding));
  require(encoding == WeightEncoding::int4 || (!has_zero_points && has_contiguous_groups()),
          "WeightFormat: has_zero_points and column_groups require the int4 encoding");
  require(
      has_contiguous_groups() || (std::ssize(column_groups) == column_count && std::ranges::min(column_groups) >= 0),
      "WeightFormat: column_groups must have a non-negative index for each of column_count={} columns", column_count);
}

void Weight::write_rows(const Matrix& source, std::span<const std::int32_t> targets) {
  require(!format_.is_quantized(), "write_rows: the weight is quantized; use write_quantized_rows");
  if (!source.empty()) store_rows(source, targets);
}

void Weight::write_quantized_rows(const QuantizedRows& source, std::span<const std::int32_t> targets) {
  require(format_.is_quantized(), "write_quantized_rows: the weight is dense; use write_rows");
  const Index target_count = std::ssize(targets);
  const Index group_count = format_.get_group_count();
  require(std::ssize(source.codes) == target_count * column_count_ &&
              std::ssize(source.scales) == target_count * group_count,
          "write_quantized_rows: got {} codes and {} scales for {} rows with column_count={} and group_count={}",
          source.codes.size(), source.scales.size(), target_count, column_count_, group_count);
  require(source.zero_points.size() == (format_.has_zero_points ? source.scales.size() : 0) &&
              source.row_scales.size() == (format_.has_row_scales() ? targets.size() : 0),
          "write_quantized_rows: got {} zero points and {} row scales, which the format does not have for {} rows",
          source.zero_points.size(), source.row_scales.size(), target_count);
  if (format_.encoding == WeightEncoding::fp8_e4m3) {
    const auto nan_count = std::ranges::count_if(source.codes, is_fp8_nan);
    require(nan_count == 0, "an FP8 weight contains {} NaN values; download or quantize the checkpoint again",
            nan_count);
  }
  if (!source.codes.empty()) store_quantized_rows(source, targets);
}

}  // namespace rankwise
