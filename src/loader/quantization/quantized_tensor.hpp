#pragma once

#include <cstdint>
#include <vector>

#include "core/matrix.hpp"
#include "loader/quantization/quantization_scheme.hpp"
#include "loader/tensor_store.hpp"

namespace rankwise {

/// The scales of some rows and groups of a quantized tensor.
struct GroupScales {
  std::vector<float> scales;              ///< [rows, groups]
  std::vector<std::uint8_t> zero_points;  ///< [rows, groups], if the scheme has zero points.
  float global_scale = 1;                 ///< Multiplies every scale.
};

/// A quantized [outputs, inputs] tensor, or a stack of them, independent of where its codes come from. Thread-safe.
class QuantizedTensor {
 public:
  QuantizedTensor(const QuantizationScheme& scheme, Index column_count);
  QuantizedTensor(const QuantizedTensor&) = delete;
  QuantizedTensor& operator=(const QuantizedTensor&) = delete;
  virtual ~QuantizedTensor() = default;

  /// Its block has at most the tensor's column count.
  const QuantizationScheme& get_scheme() const { return scheme_; }
  Index get_column_count() const { return column_count_; }
  Index get_group_size() const { return scheme_.block.column_count; }
  Range get_all_groups() const { return {0, ceil_div(column_count_, get_group_size())}; }
  /// Returns the contiguous groups that `columns` overlaps.
  Range get_groups(Range columns) const {
    return {columns.begin / get_group_size(), ceil_div(columns.end, get_group_size())};
  }
  /// Returns the columns of the contiguous `groups`.
  Range get_columns(Range groups) const {
    return {groups.begin * get_group_size(), std::min(groups.end * get_group_size(), column_count_)};
  }

  /// Returns the group of each column, or nothing if groups are contiguous.
  virtual std::vector<std::int32_t> read_column_groups() const { return {}; }
  /// Writes a byte for each code of `slice`, and returns the scales of its rows for `groups`, which include those of
  /// its columns. `slice` is not empty, and is inside one matrix of a stack.
  virtual GroupScales read(const Slice2D& slice, Range groups, ByteRows codes) const = 0;

  /// Reads `slice` into the host matrix `target`, as codes times scales.
  void read_dequantized(const Slice2D& slice, const Matrix& target) const;

 protected:
  void set_scale_type(ScaleType type) { scheme_.scale_type = type; }

 private:
  QuantizationScheme scheme_;
  Index column_count_;
};

}  // namespace rankwise
