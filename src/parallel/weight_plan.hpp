#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "parallel/partition.hpp"

namespace rankwise {

/// A vector of n values is treated as an [n, 1] matrix.
using Shape = std::vector<Index>;

enum class Axis : std::uint8_t { rows, columns };

/// The units (heads or blocks) in which a segment is partitioned, along one axis of its tensor. Unit u starts at offset
/// + ⌊u / units_per_run⌋ · run_stride + (u mod units_per_run) · unit_size.
struct ShardingSpec {
  Axis axis = Axis::rows;
  Index extent = 0;  ///< The total size of all units. The last unit may be shorter.
  Index unit_size = 1;
  Index group_size = 1;  ///< See `partition_units`.
  Index offset = 0;
  Index units_per_run = std::numeric_limits<Index>::max();
  Index run_stride = 0;
  std::optional<std::vector<Index>> live_items;  ///< The items that remain, if any are pruned.
  /// Selects which ranks get the units that remain after an even split. Over tp_size consecutive rotations, every rank
  /// has the same total. It requires `group_size` 1.
  int rotation = 0;

  /// Returns a rank's range of `extent`, ignoring `live_items`.
  Range get_local_range(Shard shard) const;
  /// Returns a rank's ranges of `extent`, in order.
  std::vector<Range> get_local_ranges(Shard shard) const;
};

/// A checkpoint tensor, or one logical part (such as Q) of a fused tensor.
struct TensorSegment {
  std::string tensor;
  Shape shape;                           ///< As stored.
  std::optional<ShardingSpec> sharding;  ///< If absent, the tensor is replicated on every rank.
  std::optional<Index> outer_index;      ///< Selects one matrix, such as an expert's, of a stacked 3D tensor.

  Index get_row_count() const { return shape[outer_index ? 1 : 0]; }
  /// Returns a rank's range of the sharded extent, or all rows of a replicated tensor.
  Range get_local_range(Shard shard) const {
    return sharding ? sharding->get_local_range(shard) : Range{0, get_row_count()};
  }
  /// Returns the size of a rank's ranges, excluding pruned units.
  Index get_local_size(Shard shard) const;
};

/// The operations that read a weight, which decide the formats that it may have in memory.
enum class WeightUse : std::uint8_t { dense, linear, embedding, lm_head, tied_lm_head };

/// A rank's weight is its part of each segment, concatenated in order along the sharded axis.
struct WeightSpec {
  std::vector<TensorSegment> segments;
  bool transposed = false;  ///< Stored as [inputs, outputs].
  WeightUse use = WeightUse::dense;
  bool is_f32 = false;  ///< Loaded as a row-major f32 array, whatever the backend's dtype.

  /// Returns the first segment of `tensor`, which must have one.
  const TensorSegment& get_segment(const std::string& tensor) const {
    return *std::ranges::find(segments, tensor, &TensorSegment::tensor);
  }
  bool is_vector() const { return segments.front().shape.size() == 1; }
};

struct Slice2D {
  Range rows;
  Range columns;

  bool operator==(const Slice2D&) const = default;
};

/// The source rows of a stacked tensor are counted across its matrices.
struct SliceCopy {
  std::string tensor;
  Slice2D source;
  Slice2D target;
};

/// The slices that one rank copies to assemble a weight, in the checkpoint's orientation.
struct WeightPlan {
  Index row_count = 0;
  Index column_count = 0;
  std::vector<SliceCopy> copies;
};

WeightPlan plan_weight(const WeightSpec& spec, Shard shard);

/// Returns the non-empty parts of the copies that fill `slice` of the weight, with targets relative to `slice`.
std::vector<SliceCopy> clip_copies(const WeightPlan& plan, const Slice2D& slice);

/// Returns the spec of a tensor that is replicated on every rank.
WeightSpec make_replicated_spec(std::string tensor, Shape shape);

}  // namespace rankwise
