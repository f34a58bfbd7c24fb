#include "loader/quantization/quantized_weight.hpp"

#include <algorithm>
#include <utility>

#include "loader/weight_source.hpp"

namespace rankwise {
namespace {

/// Returns the spec that `spec` would have if its tensors were stored as [outputs, inputs].
WeightSpec remove_transposition(WeightSpec spec) {
  if (!std::exchange(spec.transposed, false)) return spec;
  for (TensorSegment& segment : spec.segments) {
    std::swap(segment.shape.end()[-2], segment.shape.back());
    if (segment.sharding) segment.sharding->axis = segment.sharding->axis == Axis::rows ? Axis::columns : Axis::rows;
  }
  return spec;
}

bool accepts_tensor(WeightUse use, const QuantizedTensor& tensor) {
  if (use != WeightUse::embedding && use != WeightUse::tied_lm_head) return true;
  return tensor.get_scheme().encoding == WeightEncoding::int8 && tensor.get_all_groups().size() == 1;
}

/// Returns true if one weight can hold both tensors. Unless they are concatenated along the inputs, they share groups.
bool can_fuse(const QuantizedTensor& first, const QuantizedTensor& second, bool concatenates_inputs) {
  QuantizationScheme scheme = second.get_scheme();
  scheme.block = first.get_scheme().block;
  if (concatenates_inputs && scheme.scale_type == ScaleType::fp8_e4m3) return false;  // A row has one global scale.
  return scheme == first.get_scheme() &&
         (concatenates_inputs || (first.get_group_size() == second.get_group_size() &&
                                  first.read_column_groups() == second.read_column_groups()));
}

/// Copies the rectangle `source`, of `source_width` columns, to `slice` of a matrix of `target_width` columns. Source
/// columns past the width of `slice` are dropped.
template <class T>
void copy_rectangle(const std::vector<T>& source, Index source_width, const Slice2D& slice, Index target_width,
                    std::vector<T>& target) {
  for (Index row = 0; row < slice.rows.size(); ++row) {
    std::copy_n(source.begin() + row * source_width, slice.columns.size(),
                target.begin() + (slice.rows.begin + row) * target_width + slice.columns.begin);
  }
}

}  // namespace

std::optional<QuantizedWeightReader> QuantizedWeightReader::try_create(const WeightSource& source,
                                                                       const WeightSpec& spec, Shard shard) {
  if (spec.use == WeightUse::dense) return std::nullopt;
  const WeightSpec oriented = remove_transposition(spec);
  QuantizedWeightReader reader;
  Index group_count = 0;
  for (const TensorSegment& segment : oriented.segments) {
    if (reader.tensors_.contains(segment.tensor)) continue;
    std::shared_ptr<const QuantizedTensor> tensor =
        source.find_quantized_tensor({segment.tensor, segment.shape, spec.use, spec.transposed});
    const bool concatenates_inputs = segment.sharding && segment.sharding->axis == Axis::columns;
    if (!tensor || !accepts_tensor(spec.use, *tensor)) return std::nullopt;
    if (!reader.tensors_.empty() && !can_fuse(*reader.tensors_.begin()->second.values, *tensor, concatenates_inputs)) {
      return std::nullopt;
    }
    reader.has_activation_order_ |= !tensor->read_column_groups().empty();
    if (reader.has_activation_order_ && tensor->get_scheme().encoding != WeightEncoding::int4) return std::nullopt;
    reader.tensors_[segment.tensor] = {tensor, group_count};
    if (concatenates_inputs) group_count += tensor->get_all_groups().size();
  }
  reader.plan_ = plan_weight(oriented, shard);
  return reader;
}

WeightFormat QuantizedWeightReader::make_format() const {
  const QuantizationScheme& scheme = tensors_.begin()->second.values->get_scheme();
  WeightFormat format{.encoding = scheme.encoding,
                      .scale_type = scheme.scale_type,
                      .has_zero_points = scheme.has_zero_points,
                      .allows_quantized_input = scheme.allows_quantized_input};
  if (has_activation_order_) {
    format.column_groups = make_column_groups();
    return format;
  }
  // Copies either follow each other along the columns, or repeat the groups of the first.
  for (const auto& [tensor, source, target] : plan_.copies) {
    const Index group_size = tensors_.at(tensor).values->get_group_size();
    for (Index column = source.columns.begin; column < source.columns.end; column = round_up(column + 1, group_size)) {
      const Index start = column - source.columns.begin + target.columns.begin;
      if (start > format.group_starts.back()) format.group_starts.push_back(start);
    }
  }
  return format;
}

std::vector<std::int32_t> QuantizedWeightReader::make_column_groups() const {
  std::vector<std::int32_t> local_groups(plan_.column_count);
  // A shard without rows has no copies, and keeps a single group.
  for (const auto& [name, source, target] : plan_.copies) {
    const auto& [tensor, first_group] = tensors_.at(name);
    const std::vector<std::int32_t> groups = tensor->read_column_groups();
    for (Index i = 0; i < source.columns.size(); ++i) {
      const Index column = source.columns.begin + i;
      const Index group = groups.empty() ? column / tensor->get_group_size() : groups[column];
      local_groups[target.columns.begin + i] = static_cast<std::int32_t>(first_group + group);
    }
  }
  return local_groups;
}

void QuantizedWeightReader::load_rows(Range rows, std::span<std::byte> codes, Weight& weight,
                                      std::span<const std::int32_t> targets) const {
  const WeightFormat& format = weight.get_format();
  const Index group_count = format.get_group_count();
  std::vector<float> scales(rows.size() * group_count);
  std::vector<std::uint8_t> zero_points(format.has_zero_points ? scales.size() : 0);
  std::vector<float> row_scales(format.has_row_scales() ? rows.size() : 0);
  for (const auto& [name, source, target] : clip_copies(plan_, {rows, {0, plan_.column_count}})) {
    const Tensor& tensor = tensors_.at(name);
    const Range groups =
        has_activation_order_ ? tensor.values->get_all_groups() : tensor.values->get_groups(source.columns);
    const Index first_group =
        has_activation_order_
            ? tensor.first_group
            : std::ranges::lower_bound(format.group_starts, target.columns.begin) - format.group_starts.begin();
    const Slice2D local{target.rows, Range{first_group, first_group + groups.size()}.intersect({0, group_count})};
    const GroupScales part = tensor.values->read(
        source, groups, {&codes[target.rows.begin * plan_.column_count + target.columns.begin], plan_.column_count});
    copy_rectangle(part.scales, groups.size(), local, group_count, scales);
    if (format.has_zero_points) copy_rectangle(part.zero_points, groups.size(), local, group_count, zero_points);
    if (format.has_row_scales()) std::fill_n(&row_scales[target.rows.begin], target.rows.size(), part.global_scale);
  }
  weight.write_quantized_rows({codes, scales, zero_points, row_scales}, targets);
}

}  // namespace rankwise
