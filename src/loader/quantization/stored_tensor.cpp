#include "loader/quantization/stored_tensor.hpp"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "core/error.hpp"
#include "loader/checkpoint.hpp"

namespace rankwise {

StoredQuantizedTensor::StoredQuantizedTensor(const Checkpoint& checkpoint, const StoredLayout& layout,
                                             const QuantizationScheme& scheme, const Shape& shape)
    : QuantizedTensor(scheme, shape.back()),
      store_(&checkpoint.get_store()),
      dimension_count_(shape.size()),
      codes_(checkpoint, layout.codes, shape, {1, 1}),
      scales_(checkpoint, layout.scales, shape, scheme.block) {
  if (layout.zero_points) zero_points_.emplace(checkpoint, *layout.zero_points, shape, scheme.block);
  if (layout.global_scale)
    global_scale_.emplace(checkpoint, BlockTensorSpec{*layout.global_scale}, shape, BlockShape{});
  if (layout.column_groups && checkpoint.has_tensor(*layout.column_groups)) {
    column_groups_ = checkpoint.get_stored_name(*layout.column_groups);
    require(checkpoint.get_tensor_info(*column_groups_) == TensorInfo("I32", {shape.back()}),
            "tensor {} must have dtype I32 and shape [{}]", *column_groups_, shape.back());
  }
  require(column_groups_ || !scheme.has_activation_order,
          "quantization_config declares activation order, but tensor {} is missing", layout.column_groups.value_or(""));

  const std::string& type_name = scales_.get_info().type_name;
  const ScaleType stored_type = *parse_scale_type(type_name);
  if (scheme.encoding == WeightEncoding::int4 && get_scale_size(stored_type) > 1) set_scale_type(stored_type);
  require(get_code_bits(scheme.encoding) == 8 || get_scheme().scale_type == stored_type,
          "tensor {} has dtype {}, which does not match quantization_config", scales_.get_stored_name(), type_name);
}

std::vector<std::string> StoredQuantizedTensor::list_stored_names() const {
  std::vector names{codes_.get_stored_name(), scales_.get_stored_name()};
  if (zero_points_) names.push_back(zero_points_->get_stored_name());
  if (global_scale_) names.push_back(global_scale_->get_stored_name());
  if (column_groups_) names.push_back(*column_groups_);
  return names;
}

std::vector<StoredSlice> StoredQuantizedTensor::list_stored_slices(const Slice2D& slice) const {
  std::vector<StoredSlice> slices;
  if (column_groups_) slices.push_back({*column_groups_});
  if (slice.rows.empty()) return slices;
  const auto add_tensor = [&](const BlockTensor& tensor, const Slice2D& needed) {
    const bool is_divisible = tensor.get_info().shape.size() >= dimension_count_;
    slices.push_back({tensor.get_stored_name(),
                      is_divisible ? std::optional(tensor.get_stored_slice(needed)) : std::nullopt,
                      tensor.is_transposed()});
  };
  const Slice2D grouped{slice.rows, read_column_groups().empty() ? slice.columns : Range{0, get_column_count()}};
  add_tensor(codes_, slice);
  add_tensor(scales_, grouped);
  if (zero_points_) add_tensor(*zero_points_, grouped);
  if (global_scale_) add_tensor(*global_scale_, slice);
  return slices;
}

std::vector<std::int32_t> StoredQuantizedTensor::read_column_groups() const {
  if (!column_groups_) return {};
  std::vector<std::int32_t> groups(get_column_count());
  const Region region = store_->get_tensors().at(*column_groups_).get_full_region();
  store_->read(*column_groups_, region, {reinterpret_cast<std::byte*>(groups.data()), region.bytes.size()});
  const auto [min_group, max_group] = std::ranges::minmax(groups);
  require(min_group >= 0 && max_group < get_all_groups().end,
          "tensor {} has group indices from {} to {}, but there are {} groups; quantize or download the model again",
          *column_groups_, min_group, max_group, get_all_groups().end);
  for (const auto [column, group] : std::views::enumerate(groups)) {
    if (group != column / get_group_size()) return groups;
  }
  return {};
}

std::vector<std::uint8_t> StoredQuantizedTensor::read_zero_points(const Slice2D& slice, Index group_count) const {
  constexpr int kMaxZeroPoint = 15;
  if (!zero_points_) return {};
  std::vector<std::uint8_t> values(slice.rows.size() * group_count);
  zero_points_->read_integers(slice, {reinterpret_cast<std::byte*>(values.data()), group_count});
  if (get_scheme().has_zero_points) {
    require(std::ranges::max(values) <= kMaxZeroPoint, "tensor {} contains a zero point that exceeds 4 bits",
            zero_points_->get_stored_name());
    return values;
  }
  require(std::ranges::count(values, kSymmetricZeroPoint) == std::ssize(values),
          "tensor {} contains a non-zero zero point, but quantization_config declares symmetric quantization",
          zero_points_->get_stored_name());
  return {};
}

GroupScales StoredQuantizedTensor::read(const Slice2D& slice, Range groups, ByteRows codes) const {
  codes_.read_integers(slice, codes);
  const Slice2D grouped{slice.rows, get_columns(groups)};
  GroupScales result{scales_.read_scales(grouped), read_zero_points(grouped, groups.size())};
  if (global_scale_) {
    result.global_scale = 1 / global_scale_->read_scales(slice).front();
    require(std::isfinite(result.global_scale), "tensor {} is zero; quantize or download the model again",
            global_scale_->get_stored_name());
  }
  return result;
}

}  // namespace rankwise
