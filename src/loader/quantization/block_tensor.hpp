#pragma once

#include <string>
#include <vector>

#include "loader/quantization/stored_layout.hpp"
#include "loader/tensor_store.hpp"

namespace rankwise {

/// A stored tensor with one value for each block of a weight. It is addressed by the weight's global rows and columns,
/// so it follows the weight's partition, and a shard boundary may fall inside a block or a packed element.
///
/// A `slice` of the weight is not empty. The rows of a stacked weight are counted across its matrices, as in a
/// `SliceCopy`, and a slice is inside one matrix.
class BlockTensor {
 public:
  /// Throws unless `checkpoint` stores `spec` in the dtype and the shape for a weight of `weight_shape`.
  BlockTensor(const Checkpoint& checkpoint, const BlockTensorSpec& spec, const Shape& weight_shape, BlockShape block);

  /// Returns the name in the tensor store.
  const std::string& get_stored_name() const { return spec_.tensor; }
  const TensorInfo& get_info() const { return *info_; }
  bool is_transposed() const { return spec_.transposed; }
  /// Returns the stored rows and elements that hold the values of `slice`.
  Slice2D get_stored_slice(const Slice2D& slice) const;

  /// These return a row for each row of `slice`, and a column for each block that it overlaps. `read_scales` throws if
  /// a value is not finite.
  void read_integers(const Slice2D& slice, ByteRows target) const;
  std::vector<float> read_scales(const Slice2D& slice) const;

 private:
  /// How a value's position in the stored bytes of a slice depends on its row and on its block column.
  struct ValueIndices {
    std::vector<Index> rows;
    std::vector<Index> columns;
  };

  void validate_shape(const Shape& weight_shape) const;
  Range get_block_columns(Range columns) const;
  void read_stored_slice(const Slice2D& stored, ByteRows target) const;
  std::vector<std::byte> read_stored_slice(const Slice2D& stored) const;
  ValueIndices compute_value_indices(const Slice2D& slice) const;

  const TensorStore* store_;
  const TensorInfo* info_;
  BlockTensorSpec spec_;
  Index matrix_row_count_;
  BlockShape block_;
  BlockShape element_blocks_{1, 1};  ///< The blocks whose values share a stored element.
  Index stored_row_count_ = 0;       ///< Of one matrix.
  Index stored_column_count_ = 0;
};

/// Returns nothing if `type_name` is not a safetensors dtype of scales.
std::optional<ScaleType> parse_scale_type(std::string_view type_name);

}  // namespace rankwise
