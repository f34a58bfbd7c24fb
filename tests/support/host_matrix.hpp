#pragma once

// Matrices of doubles on the host, for inputs and references.

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numbers>
#include <random>
#include <span>
#include <vector>

#include "core/matrix.hpp"

namespace rankwise::testing {

using Random = std::mt19937_64;

/// Returns an integer in [0, count).
inline Index sample_uniform_index(Random& random, Index count) { return static_cast<Index>(random() % count); }

/// Returns an approximately standard normal value: the scaled sum of four uniform values.
inline double sample_normal(Random& random) {
  const auto parts = std::bit_cast<std::array<std::int16_t, 4>>(random());
  return (parts[0] + parts[1] + parts[2] + parts[3] + 2) * (std::numbers::sqrt3 / 65536);
}

class HostMatrix {
 public:
  HostMatrix() = default;
  HostMatrix(Index get_row_count, Index get_column_count, double value = 0)
      : row_count_(get_row_count), column_count_(get_column_count), values_(get_row_count * get_column_count, value) {}

  /// Returns approximately normal values that are exactly representable in `precision`. The rows of a large matrix are
  /// distinct windows into one short sequence, so generation is fast.
  static HostMatrix make_random(Random& random, Index row_count, Index column_count, DType precision,
                                double deviation = 1, double mean = 0) {
    constexpr Index kPrime = 32749;
    std::vector<float> samples(std::min(row_count * column_count, kPrime + column_count));
    for (float& value : samples) value = static_cast<float>(mean + deviation * sample_normal(random));
    std::vector<std::byte> rounded(samples.size() * get_element_size(precision));
    convert_elements(samples.data(), DType::f32, rounded.data(), precision, std::ssize(samples));
    convert_elements(rounded.data(), precision, samples.data(), DType::f32, std::ssize(samples));
    HostMatrix matrix;
    matrix.row_count_ = row_count;
    matrix.column_count_ = column_count;
    matrix.period_ = kPrime;
    matrix.values_.assign(samples.begin(), samples.end());
    return matrix;
  }

  /// Reads a matrix in host memory.
  static HostMatrix from_matrix(const Matrix& host) {
    HostMatrix matrix(host.row_count, host.column_count);
    std::vector<float> row(host.column_count);
    for (Index r = 0; r < host.row_count; ++r) {
      convert_elements(host.get_row(r), host.type, row.data(), DType::f32, host.column_count);
      std::ranges::copy(row, matrix[r].begin());
    }
    return matrix;
  }

  /// Rounds into a matrix of the same shape in host memory.
  void write_to(const Matrix& host) const {
    if (host.empty()) return;
    const std::vector<float> samples(values_.begin(), values_.end());
    std::vector<std::byte> rounded(samples.size() * get_element_size(host.type));
    convert_elements(samples.data(), DType::f32, rounded.data(), host.type, std::ssize(samples));
    for (Index r = 0; r < row_count_; ++r) {
      std::memcpy(host.get_row(r), &rounded[get_row_offset(r) * get_element_size(host.type)],
                  column_count_ * get_element_size(host.type));
    }
  }

  Index get_row_count() const { return row_count_; }
  Index get_column_count() const { return column_count_; }
  std::span<double> operator[](Index row) { return std::span(values_).subspan(get_row_offset(row), column_count_); }
  std::span<const double> operator[](Index row) const {
    return std::span(values_).subspan(get_row_offset(row), column_count_);
  }
  bool operator==(const HostMatrix&) const = default;

 private:
  Index get_row_offset(Index row) const { return row * column_count_ % period_; }

  Index row_count_ = 0;
  Index column_count_ = 0;
  Index period_ = std::numeric_limits<Index>::max();
  std::vector<double> values_;
};

}  // namespace rankwise::testing
