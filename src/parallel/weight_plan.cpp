#include "parallel/weight_plan.hpp"

#include <utility>

namespace rankwise {
namespace {

/// Returns the ranges along the tensor's axis that store a rank's units.
std::vector<Range> get_stored_ranges(const ShardingSpec& sharding, Shard shard) {
  std::vector<Range> stored_ranges;
  for (const Range local_range : sharding.get_local_ranges(shard)) {
    for (Index position = local_range.begin; position < local_range.end;) {
      const Index unit = position / sharding.unit_size;
      const Index left_in_run = std::min(sharding.units_per_run - unit % sharding.units_per_run,
                                         ceil_div(local_range.end - position, sharding.unit_size));
      const Index length = std::min(left_in_run * sharding.unit_size, local_range.end - position);
      const Index start = sharding.offset + unit / sharding.units_per_run * sharding.run_stride +
                          unit % sharding.units_per_run * sharding.unit_size;
      if (stored_ranges.empty() || stored_ranges.back().end != start) stored_ranges.push_back({start, start});
      stored_ranges.back().end += length;
      position += length;
    }
  }
  return stored_ranges;
}

}  // namespace

Range ShardingSpec::get_local_range(Shard shard) const {
  const Index unit_count = ceil_div(extent, unit_size);
  Range local_units = partition_units(shard, unit_count, group_size);
  if (rotation != 0) {
    // The boundaries are in fractions of a unit, and the rotation offsets their rounding.
    const Range fractions = partition_units(shard, unit_count * shard.size).shift_by(rotation % shard.size);
    local_units = {fractions.begin / shard.size, fractions.end / shard.size};
  }
  return Range{local_units.begin * unit_size, local_units.end * unit_size}.intersect({0, extent});
}

std::vector<Range> ShardingSpec::get_local_ranges(Shard shard) const {
  if (!live_items) return {get_local_range(shard)};
  std::vector<Range> parts;
  for (const Index unit : partition_units(shard, *live_items, group_size)) {
    parts.push_back({unit * unit_size, (unit + 1) * unit_size});
  }
  return parts;
}

Index TensorSegment::get_local_size(Shard shard) const {
  Index size = 0;
  for (const Range part : sharding ? sharding->get_local_ranges(shard) : std::vector{get_local_range(shard)}) {
    size += part.size();
  }
  return size;
}

WeightPlan plan_weight(const WeightSpec& spec, Shard shard) {
  WeightPlan plan;
  Index local_offset = 0;
  for (const TensorSegment& segment : spec.segments) {
    const Slice2D full_slice{{0, segment.get_row_count()}, {0, spec.is_vector() ? 1 : segment.shape.back()}};
    const bool by_columns = segment.sharding && segment.sharding->axis == Axis::columns;
    Range Slice2D::* const axis = by_columns ? &Slice2D::columns : &Slice2D::rows;
    for (const Range stored_range :
         segment.sharding ? get_stored_ranges(*segment.sharding, shard) : std::vector{full_slice.rows}) {
      SliceCopy& copy = plan.copies.emplace_back(SliceCopy{segment.tensor, full_slice, full_slice});
      copy.source.*axis = stored_range;
      copy.source.rows = copy.source.rows.shift_by(segment.outer_index.value_or(0) * segment.get_row_count());
      copy.target.*axis = {local_offset, local_offset + stored_range.size()};
      local_offset += stored_range.size();
    }
    plan.row_count = by_columns ? full_slice.rows.size() : local_offset;
    plan.column_count = by_columns ? local_offset : full_slice.columns.size();
  }
  return plan;
}

std::vector<SliceCopy> clip_copies(const WeightPlan& plan, const Slice2D& slice) {
  std::vector<SliceCopy> parts;
  for (const auto& [tensor, source, target] : plan.copies) {
    const Range rows = target.rows.intersect(slice.rows);
    const Range columns = target.columns.intersect(slice.columns);
    if (rows.empty() || columns.empty()) continue;
    parts.push_back({tensor,
                     {rows.shift_by(source.rows.begin - target.rows.begin),
                      columns.shift_by(source.columns.begin - target.columns.begin)},
                     {rows.shift_by(-slice.rows.begin), columns.shift_by(-slice.columns.begin)}});
  }
  return parts;
}

WeightSpec make_replicated_spec(std::string tensor, Shape shape) {
  return {{TensorSegment{std::move(tensor), std::move(shape)}}};
}

}  // namespace rankwise
