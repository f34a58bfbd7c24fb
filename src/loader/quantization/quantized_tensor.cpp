#include "loader/quantization/quantized_tensor.hpp"

#include <algorithm>
#include <utility>

#include "core/error.hpp"

namespace rankwise {

QuantizedTensor::QuantizedTensor(const QuantizationScheme& scheme, Index column_count)
    : scheme_(scheme), column_count_(column_count) {
  scheme_.block.column_count = std::min(scheme.block.column_count, column_count);
}

void QuantizedTensor::read_dequantized(const Slice2D& slice, const Matrix& target) const {
  if (target.empty()) return;
  const std::vector<std::int32_t> column_groups = read_column_groups();
  const Range groups = column_groups.empty() ? get_groups(slice.columns) : get_all_groups();
  const Index width = target.column_count;
  std::vector<std::byte> codes(target.row_count * width);
  const auto [scales, zero_points, global_scale] = read(slice, groups, {codes.data(), width});
  require(scheme_.encoding != WeightEncoding::fp8_e4m3 || std::ranges::none_of(codes, is_fp8_nan),
          "an FP8 weight contains a NaN; quantize or download the model again");

  std::vector<float> values(width);
  for (Index row = 0; row < target.row_count; ++row) {
    for (Index i = 0; i < width; ++i) {
      const Index column = slice.columns.begin + i;
      const Index group = column_groups.empty() ? column / get_group_size() : column_groups[column];
      const Index index = row * groups.size() + group - groups.begin;
      const int zero_point = zero_points.empty() ? kSymmetricZeroPoint : zero_points[index];
      values[i] = decode_weight(scheme_.encoding, std::to_underlying(codes[row * width + i]), zero_point) *
                  scales[index] * global_scale;
    }
    convert_elements(values.data(), DType::f32, target.get_row(row), target.type, width);
  }
}

}  // namespace rankwise
