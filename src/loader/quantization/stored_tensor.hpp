#pragma once

#include <optional>
#include <string>
#include <vector>

#include "loader/quantization/block_tensor.hpp"
#include "loader/quantization/quantized_tensor.hpp"

namespace rankwise {

/// The part of one stored tensor that a slice of a weight needs.
struct StoredSlice {
  std::string stored_name;
  std::optional<Slice2D> slice;  ///< In stored rows and elements. If absent, the tensor is needed entirely.
  bool transposed = false;       ///< Its rows follow the weight's columns.
};

/// A quantized tensor of a checkpoint, in any format. The checkpoint must outlive it.
class StoredQuantizedTensor final : public QuantizedTensor {
 public:
  /// Throws unless `checkpoint` stores the tensors of `layout` in the dtypes and shapes for a weight of `shape`.
  StoredQuantizedTensor(const Checkpoint& checkpoint, const StoredLayout& layout, const QuantizationScheme& scheme,
                        const Shape& shape);

  /// Returns the names of its tensors in the tensor store.
  std::vector<std::string> list_stored_names() const;
  /// Returns an entry for each of its stored tensors. An empty `slice` needs only the column groups, which decide the
  /// format of a shard.
  std::vector<StoredSlice> list_stored_slices(const Slice2D& slice) const;

  std::vector<std::int32_t> read_column_groups() const override;
  GroupScales read(const Slice2D& slice, Range groups, ByteRows codes) const override;

 private:
  std::vector<std::uint8_t> read_zero_points(const Slice2D& slice, Index group_count) const;

  const TensorStore* store_;
  std::size_t dimension_count_;
  BlockTensor codes_;
  BlockTensor scales_;
  std::optional<BlockTensor> zero_points_;
  std::optional<BlockTensor> global_scale_;
  std::optional<std::string> column_groups_;  ///< A stored name.
};

}  // namespace rankwise
