#pragma once

// Reference implementations in float64, each with a bound on the error of a correct backend.

#include <limits>
#include <span>
#include <string>
#include <vector>

#include "kernels/backend.hpp"
#include "support/host_matrix.hpp"

namespace rankwise::testing {

using Row = std::span<const double>;

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
/// The multiplications that the reference may perform per output; the checked elements are sampled to fit.
inline constexpr Index kMaxReferenceFlops = 1'000'000;
/// One unit in the last place of an f32, relative to its value.
inline constexpr double kUlp = 0x1p-23;

struct Bounded {
  double value = 0;
  double error = 0;

  /// Returns the value with the error of rounding to `type` added.
  Bounded round_to(DType type) const;
};

Bounded operator+(Bounded a, Bounded b);
Bounded operator-(Bounded a, Bounded b);
Bounded operator*(Bounded a, Bounded b);

/// The types to which a backend may round intermediate values.
struct Precision {
  explicit Precision(const Backend& backend)
      : weights(backend.get_dtype()), activations(backend.get_activation_type()) {}

  DType weights;
  DType activations;
};

/// A row whose values have independent errors.
struct NoisyRow {
  std::vector<double> values;
  std::vector<double> errors;
};

NoisyRow make_exact_row(Row values);
/// `bias` may be empty.
NoisyRow normalize_row(const NoisyRow& sum, NormKind kind, double epsilon, Row weight, Row bias, Precision precision);
Bounded dot(const NoisyRow& input, Row weight);
Bounded activate(Activation function, Bounded x);
Bounded apply_clamped_swiglu(SwigluParams params, Bounded gate, Bounded up);

double compute_reference_alibi(float slope, Index position);
/// Returns the pages of the `budget` smallest (key, page) pairs in ascending order, padded with -1.
std::vector<std::int32_t> select_top_pages(std::vector<std::pair<double, std::int32_t>> ranking, Index budget);

struct AttendedKey {
  Row key;
  Row value;
  double mask = 0;
  double error = 0;  ///< Of each element of the key and of the value.
};

std::vector<Bounded> attend(Row query, std::span<const AttendedKey> keys, Index value_size, double scale,
                            Precision precision);

/// Collects an output's mismatches into one assertion, which reports the first and the largest.
class Comparison {
 public:
  Comparison(std::string name, HostMatrix actual) : name_(std::move(name)), actual_(std::move(actual)) {}

  const HostMatrix& get_actual() const { return actual_; }
  void expect(Index row, Index column, Bounded expected);
  /// Checks that every element of `row` is finite, or if `written` is false, that none is.
  void expect_written(Index row, bool written = true);
  void report() const;

 private:
  void add_failure(Index row, Index column, const std::string& expected, double excess);

  std::string name_;
  HostMatrix actual_;
  Index compared_count_ = 0;
  Index failure_count_ = 0;
  Range bad_rows_, bad_columns_;
  std::string first_, worst_;
  double worst_excess_ = 0;
};

/// Returns all indices below `count` if there are at most `max_count`; otherwise the first, the last and random ones.
std::vector<Index> sample_indices(Random& random, Index count, Index max_count);

}  // namespace rankwise::testing
