#pragma once

#include <numeric>
#include <vector>

#include "support/host_matrix.hpp"

namespace rankwise::testing {

inline std::vector<float> to_floats(const HostMatrix& table) {
  std::vector<float> values;
  for (Index row = 0; row < table.get_row_count(); ++row) {
    values.insert(values.end(), table[row].begin(), table[row].end());
  }
  return values;
}

/// Returns input · weightᵀ.
inline HostMatrix multiply_transposed(const HostMatrix& input, const HostMatrix& weight) {
  HostMatrix output(input.get_row_count(), weight.get_row_count());
  for (Index row = 0; row < input.get_row_count(); ++row) {
    for (Index i = 0; i < weight.get_row_count(); ++i) {
      output[row][i] = std::inner_product(input[row].begin(), input[row].end(), weight[i].begin(), 0.0);
    }
  }
  return output;
}

}  // namespace rankwise::testing
