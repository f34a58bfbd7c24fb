#pragma once

#include "kernels/fixtures.hpp"

namespace rankwise::testing {

/// Returns the value of a code from the definition of its format. It shares no code with `decode_weight`.
double get_code_value(WeightEncoding encoding, int code, int zero_point = 8);

/// Returns `format` with contiguous groups of `group_size` columns.
WeightFormat make_grouped_format(WeightFormat format, Index group_size, Index column_count);
/// Returns one format of each kind that the loader produces, including one whose groups are not contiguous.
std::vector<WeightFormat> list_quantized_formats(Index column_count);

/// Adds the error of the integers to which the CPU backend may round the input of a weight of `encoding`.
NoisyRow add_input_quantization_error(NoisyRow input, WeightEncoding encoding, const Backend& backend);

/// With powers of two, each code times its scale is exactly representable in every dtype.
enum class ScaleKind : std::uint8_t { power_of_two, arbitrary };

/// Random codes and scales, whose products are at most 1 in magnitude.
class QuantizedFixture {
 public:
  QuantizedFixture(Random& random, Index row_count, Index column_count, WeightFormat format, ScaleKind scale_kind);

  /// Returns each code times its scale.
  const HostMatrix& get_values() const { return values_; }
  /// Returns a shard of the weight. Its rows are written in two calls, in a random order.
  std::unique_ptr<Weight> make_weight(Backend& backend, Range rows, Range columns) const;

 private:
  Index find_group(Index column) const;
  WeightFormat get_shard_format(Range columns) const;

  WeightFormat format_;
  HostMatrix codes_, scales_, zero_points_, row_scales_, values_;
};

}  // namespace rankwise::testing
