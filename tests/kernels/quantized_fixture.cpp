#include "kernels/quantized_fixture.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

namespace rankwise::testing {
namespace {

/// Returns a value in [0.5, 1] that `type` represents exactly.
double sample_mantissa(Random& random, ScaleType type, ScaleKind kind) {
  constexpr std::array kFractionBits{23, 10, 7, 3, 0};  // In the order of `ScaleType`.
  const Index step_count = Index{1} << kFractionBits.at(std::to_underlying(type));
  if (kind == ScaleKind::power_of_two) return 1;
  return static_cast<double>(step_count + sample_uniform_index(random, step_count)) /
         static_cast<double>(2 * step_count);
}

double sample_scale(Random& random, const WeightFormat& format, ScaleKind kind) {
  int max_exponent = get_code_bits(format.encoding) == 8 ? -9 : -4;
  if (format.has_row_scales()) max_exponent = 2;
  const double mantissa = sample_mantissa(random, format.scale_type, kind);
  const double scale = std::ldexp(mantissa, max_exponent - static_cast<int>(sample_uniform_index(random, 4)));
  return format.encoding == WeightEncoding::int4 && sample_uniform_index(random, 2) == 0 ? -scale : scale;
}

template <class T>
void append_values(std::vector<T>& target, std::span<const double> values) {
  for (const double value : values) target.push_back(static_cast<T>(value));
}

}  // namespace

double get_code_value(WeightEncoding encoding, int code, int zero_point) {
  if (encoding == WeightEncoding::int8) return code < 128 ? code : code - 256;
  if (encoding == WeightEncoding::int4) return code - zero_point;
  if (encoding == WeightEncoding::fp4_e2m1) {
    constexpr std::array kMagnitudes{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
    return code < 8 ? kMagnitudes.at(code) : -kMagnitudes.at(code - 8);
  }
  const int exponent = code / 8 % 16;
  const double fraction = (code % 8) / 8.0;
  const double magnitude = exponent == 0 ? std::ldexp(fraction, -6) : std::ldexp(1 + fraction, exponent - 7);
  return code < 128 ? magnitude : -magnitude;
}

WeightFormat make_grouped_format(WeightFormat format, Index group_size, Index column_count) {
  for (Index start = group_size; start < column_count; start += group_size) format.group_starts.push_back(start);
  return format;
}

std::vector<WeightFormat> list_quantized_formats(Index column_count) {
  using enum WeightEncoding;
  Random random(column_count);
  std::vector<std::int32_t> column_groups = make_permutation(random, column_count);
  for (std::int32_t& group : column_groups) group /= 32;
  return {{.encoding = int8},
          {.encoding = fp8_e4m3},
          make_grouped_format({fp8_e4m3}, 128, column_count),
          make_grouped_format({int4, {0}, ScaleType::bf16}, 32, column_count),
          make_grouped_format({int4, {0}, ScaleType::f16, true}, 128, column_count),
          {int4, {0}, ScaleType::f32},
          {int4, {0}, ScaleType::f16, true, column_groups},
          make_grouped_format({fp4_e2m1, {0}, ScaleType::fp8_e4m3}, 16, column_count),
          make_grouped_format({fp4_e2m1, {0}, ScaleType::e8m0}, 32, column_count)};
}

NoisyRow add_input_quantization_error(NoisyRow input, WeightEncoding encoding, const Backend& backend) {
  if (backend.is_gpu() || backend.is_exact() || backend.get_dtype() == DType::f32) return input;
  if (encoding == WeightEncoding::dense || encoding == WeightEncoding::fp8_e4m3) return input;
  double max_magnitude = 0;
  for (const double value : input.values) max_magnitude = std::max(max_magnitude, std::abs(value));
  const bool has_8_bits = encoding != WeightEncoding::int8 && backend.get_dtype() == DType::bf16;
  for (double& error : input.errors) error += max_magnitude * (has_8_bits ? 0.5 / 127 : 0x1p-15);
  return input;
}

QuantizedFixture::QuantizedFixture(Random& random, Index row_count, Index column_count, WeightFormat format,
                                   ScaleKind scale_kind)
    : format_(std::move(format)),
      codes_(row_count, column_count),
      scales_(row_count, format_.get_group_count()),
      zero_points_(row_count, format_.get_group_count(), 8),
      row_scales_(row_count, 1, 1),
      values_(row_count, column_count) {
  std::vector<Index> groups(column_count);
  for (Index column = 0; column < column_count; ++column) groups[column] = find_group(column);
  for (Index row = 0; row < row_count; ++row) {
    for (double& scale : scales_[row]) scale = sample_scale(random, format_, scale_kind);
    if (format_.has_zero_points) {
      for (double& zero_point : zero_points_[row]) zero_point = static_cast<double>(sample_uniform_index(random, 16));
    }
    if (format_.has_row_scales()) {
      row_scales_[row][0] =
          std::ldexp(sample_mantissa(random, ScaleType::f32, scale_kind), -5 - static_cast<int>(row % 2));
    }
    for (Index column = 0; column < column_count; ++column) {
      auto code = static_cast<int>(sample_uniform_index(random, 1 << get_code_bits(format_.encoding)));
      if (format_.encoding == WeightEncoding::fp8_e4m3 && code % 128 == 127) --code;
      const Index group = groups[column];
      codes_[row][column] = code;
      values_[row][column] = get_code_value(format_.encoding, code, static_cast<int>(zero_points_[row][group])) *
                             scales_[row][group] * row_scales_[row][0];
    }
  }
}

Index QuantizedFixture::find_group(Index column) const {
  if (!format_.column_groups.empty()) return format_.column_groups[column];
  return std::ranges::count_if(format_.group_starts, [&](Index start) { return start <= column; }) - 1;
}

WeightFormat QuantizedFixture::get_shard_format(Range columns) const {
  WeightFormat format = format_;
  format.group_starts = {0};
  for (const Index start : format_.group_starts) {
    if (columns.begin < start && start < columns.end) format.group_starts.push_back(start - columns.begin);
  }
  if (!format_.column_groups.empty()) {
    format.column_groups.assign_range(std::span(format_.column_groups).subspan(columns.begin, columns.size()));
  }
  return format;
}

std::unique_ptr<Weight> QuantizedFixture::make_weight(Backend& backend, Range rows, Range columns) const {
  const WeightFormat format = get_shard_format(columns);
  const Index first_group = format_.column_groups.empty() ? find_group(columns.begin) : 0;
  const Index group_count = format.get_group_count();
  std::unique_ptr<Weight> weight = backend.make_weight(rows.size(), columns.size(), format);
  Random random(rows.size());
  const std::vector<std::int32_t> order = make_permutation(random, rows.size());
  for (const auto targets : {std::span(order).first(order.size() / 3), std::span(order).subspan(order.size() / 3)}) {
    std::vector<std::uint8_t> codes;
    std::vector<float> scales;
    std::vector<std::uint8_t> zero_points;
    std::vector<float> row_scales;
    for (const Index target : targets) {
      const Index row = rows.begin + target;
      append_values(codes, codes_[row].subspan(columns.begin, columns.size()));
      append_values(scales, scales_[row].subspan(first_group, group_count));
      if (format.has_zero_points) append_values(zero_points, zero_points_[row].subspan(first_group, group_count));
      if (format.has_row_scales()) append_values(row_scales, row_scales_[row]);
    }
    weight->write_quantized_rows({std::as_bytes(std::span(codes)), scales, zero_points, row_scales}, targets);
  }
  return weight;
}

}  // namespace rankwise::testing
