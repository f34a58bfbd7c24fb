#include "kernels/reference.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <cmath>
#include <numbers>
#include <numeric>
#include <stdexcept>
#include <utility>

namespace rankwise::testing {
namespace {

double square(double x) { return x * x; }

/// Returns the maximum relative error of rounding to nearest.
double get_unit_roundoff(DType type) {
  switch (type) {
    case DType::f32: return 0x1p-24;
    case DType::f16: return 0x1p-11;
    case DType::bf16: return 0x1p-8;
  }
  std::unreachable();
}

/// The absolute error has a lower bound, which is significant for f16 subnormals.
double get_rounding_error(double value, DType type) {
  return std::max(get_unit_roundoff(type) * std::abs(value), type == DType::f16 ? 0x1p-25 : 0x1p-126);
}

/// Bounds a sum of independent uniform errors by six standard deviations, given the sum of their squared bounds.
double get_independent_error_bound(double squares) { return 6 * std::sqrt(squares / 3); }

/// Bounds the error of adding terms of random sign in f32, in any order, given the sum of their magnitudes.
double get_summation_error(std::size_t terms, double magnitude) {
  return (std::sqrt(static_cast<double>(terms)) + 4) * kUlp * magnitude;
}

double apply_activation(Activation function, double x) {
  switch (function) {
    case Activation::silu: return x / (1 + std::exp(-x));
    case Activation::gelu: return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
    case Activation::gelu_tanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    case Activation::clamped_swiglu: throw std::invalid_argument("clamped_swiglu takes two values");
    case Activation::relu: break;
  }
  return std::max(x, 0.0);
}

/// The query may be rounded to the cache's type after scaling.
Bounded compute_score(Row query, const AttendedKey& key, double scale, Precision precision) {
  double sum = 0, magnitude = 0, squares = 0, query_squares = 0;
  for (std::size_t i = 0; i < query.size(); ++i) {
    const double term = scale * query[i] * key.key[i];
    sum += term;
    magnitude += std::abs(term);
    squares += term * term;
    query_squares += square(scale * query[i]);
  }
  const double noise = get_independent_error_bound(squares * square(get_unit_roundoff(precision.weights)) +
                                                   query_squares * square(key.error));
  return {sum + key.mask, noise + get_summation_error(query.size(), magnitude + std::abs(key.mask))};
}

}  // namespace

Bounded Bounded::round_to(DType type) const {
  return {value, error + get_rounding_error(std::abs(value) + error, type)};
}

Bounded operator+(Bounded a, Bounded b) { return Bounded{a.value + b.value, a.error + b.error}.round_to(DType::f32); }
Bounded operator-(Bounded a, Bounded b) { return a + Bounded{-b.value, b.error}; }
Bounded operator*(Bounded a, Bounded b) {
  const double error = std::abs(a.value) * b.error + std::abs(b.value) * a.error + a.error * b.error;
  return Bounded{a.value * b.value, error}.round_to(DType::f32);
}

NoisyRow make_exact_row(Row values) { return {{values.begin(), values.end()}, std::vector<double>(values.size())}; }

NoisyRow normalize_row(const NoisyRow& sum, NormKind kind, double epsilon, Row weight, Row bias, Precision precision) {
  const std::size_t size = sum.values.size();
  const auto count = static_cast<double>(size);
  const double mean = kind == NormKind::layer ? std::reduce(sum.values.begin(), sum.values.end()) / count : 0;
  double variance = 0, magnitude = 0, error_squares = 0, variance_squares = 0;
  for (std::size_t i = 0; i < size; ++i) {
    variance += square(sum.values[i] - mean) / count;
    magnitude += std::abs(sum.values[i]) / count;
    error_squares += square(sum.errors[i] / count);
    variance_squares += square(2 * (sum.values[i] - mean) * sum.errors[i] / count);
  }
  const Bounded center{mean, kind == NormKind::layer
                                 ? get_independent_error_bound(error_squares) + get_summation_error(size, magnitude)
                                 : 0};
  const double variance_error =
      get_independent_error_bound(variance_squares) + get_summation_error(size, variance + mean * mean);
  const double scale = 1 / std::sqrt(variance + epsilon);
  const Bounded factor{scale, scale * (variance_error / 2 / (variance + epsilon) + 4 * kUlp)};

  NoisyRow output;
  for (std::size_t i = 0; i < size; ++i) {
    const Bounded scaled = (Bounded{sum.values[i], sum.errors[i]} - center) * factor * Bounded{weight[i]};
    const Bounded result = (scaled + Bounded{bias.empty() ? 0 : bias[i]}).round_to(precision.activations);
    output.values.push_back(result.value);
    output.errors.push_back(result.error);
  }
  return output;
}

Bounded dot(const NoisyRow& input, Row weight) {
  double sum = 0, magnitude = 0, squares = 0;
  for (std::size_t i = 0; i < weight.size(); ++i) {
    sum += input.values[i] * weight[i];
    magnitude += std::abs(input.values[i] * weight[i]);
    squares += square(input.errors[i] * weight[i]);
  }
  return {sum, get_independent_error_bound(squares) + get_summation_error(weight.size(), magnitude)};
}

Bounded activate(Activation function, Bounded x) {
  // No activation's slope exceeds 1.13, and each is x times a factor that f32 computes within a few ULPs.
  return {apply_activation(function, x.value), 1.13 * x.error + 4 * kUlp * std::abs(x.value)};
}

Bounded apply_clamped_swiglu(SwigluParams params, Bounded gate, Bounded up) {
  const double limit = params.limit;
  const Bounded scaled_gate = Bounded{std::min(gate.value, limit), gate.error} * Bounded{params.alpha};
  return activate(Activation::silu, scaled_gate) * Bounded{1.0 / params.alpha} *
         (Bounded{std::clamp(up.value, -limit, limit), up.error} + Bounded{1});
}

double compute_reference_alibi(float slope, Index position) {
  const auto to_bf16 = [](float value) {
    std::uint16_t bits = 0;
    convert_elements(&value, DType::f32, &bits, DType::bf16, 1);
    convert_elements(&bits, DType::bf16, &value, DType::f32, 1);
    return value;
  };
  return to_bf16(to_bf16(slope) * to_bf16(static_cast<float>(position)));
}

std::vector<std::int32_t> select_top_pages(std::vector<std::pair<double, std::int32_t>> ranking, Index budget) {
  std::ranges::sort(ranking);
  std::vector<std::int32_t> pages;
  for (Index i = 0; i < std::min(budget, std::ssize(ranking)); ++i) pages.push_back(ranking[i].second);
  std::ranges::sort(pages);
  pages.resize(budget, -1);
  return pages;
}

std::vector<Bounded> attend(Row query, std::span<const AttendedKey> keys, Index value_size, double scale,
                            Precision precision) {
  std::vector<Bounded> output(value_size);
  std::vector<Bounded> scores;
  double max_score = -kInfinity;
  for (const AttendedKey& key : keys) {
    scores.push_back(compute_score(query, key, scale, precision));
    max_score = std::max(max_score, scores.back().value);
  }
  if (max_score == -kInfinity) return output;
  double total = 0;
  for (const Bounded& score : scores) total += std::exp(score.value - max_score);
  for (std::size_t k = 0; k < keys.size(); ++k) {
    const double probability = std::exp(scores[k].value - max_score) / total;
    for (Index i = 0; i < value_size; ++i) output[i].value += probability * keys[k].value[i];
  }

  // A score's error moves the output towards or away from its value. Weights may be rounded to the cache's type.
  struct Sums {
    double from_scores = 0, from_rounding = 0, magnitude = 0;
  };
  std::vector<Sums> sums(value_size);
  double value_error = 0;
  for (std::size_t k = 0; k < keys.size(); ++k) {
    const double weight = std::exp(scores[k].value - max_score);
    if (weight == 0) continue;
    const double shift = weight / total * std::expm1(scores[k].error + 4 * kUlp * (1 + max_score - scores[k].value));
    const double rounding = get_rounding_error(weight, precision.weights) / total;
    value_error += weight / total * keys[k].error;
    for (Index i = 0; i < value_size; ++i) {
      const double value = keys[k].value[i];
      sums[i].from_scores += square(shift * (value - output[i].value));
      sums[i].from_rounding += square(rounding * value);
      sums[i].magnitude += weight * std::abs(value);
    }
  }
  for (Index i = 0; i < value_size; ++i) {
    output[i].error = std::sqrt(2 * sums[i].from_scores) + get_independent_error_bound(sums[i].from_rounding) +
                      value_error + get_summation_error(keys.size(), sums[i].magnitude / total);
    output[i] = output[i].round_to(precision.weights).round_to(precision.activations);  // Denominator and result.
  }
  return output;
}

void Comparison::expect(Index row, Index column, Bounded expected) {
  ++compared_count_;
  const double error = std::abs(actual_[row][column] - expected.value);
  if (actual_[row][column] == expected.value || error <= expected.error) return;
  add_failure(row, column, fmt::format("{:.8g} within {:.2g}", expected.value, expected.error), error / expected.error);
}

void Comparison::expect_written(Index row, bool written) {
  Index column = 0;
  for (const double value : actual_[row]) {
    if (std::isfinite(value) != written) add_failure(row, column, written ? "finite" : "left as NaN", kInfinity);
    ++column;
  }
}

void Comparison::add_failure(Index row, Index column, const std::string& expected, double excess) {
  const bool first = failure_count_++ == 0;
  const auto extend = [&](Range& range, Index index) {
    range = first ? Range{index, index + 1} : Range{std::min(range.begin, index), std::max(range.end, index + 1)};
  };
  extend(bad_rows_, row);
  extend(bad_columns_, column);
  if (!first && !(excess > worst_excess_)) return;
  worst_excess_ = excess;
  worst_ = fmt::format("[{}, {}] is {:.8g}, but should be {}", row, column, actual_[row][column], expected);
  if (first) first_ = worst_;
}

void Comparison::report() const {
  if (failure_count_ == 0) {
    const bool is_empty = actual_.get_row_count() == 0 || actual_.get_column_count() == 0;
    INFO(fmt::format("{} [{}, {}]: no element was compared with a reference", name_, actual_.get_row_count(),
                     actual_.get_column_count()));
    CHECK((compared_count_ > 0 || is_empty));
    return;
  }
  FAIL_CHECK(
      fmt::format("{} [{}, {}]: {} bad ({} compared) in rows [{}, {}), columns [{}, {})\nfirst: {}\n"
                  "worst, at {:.3g} times the bound: {}",
                  name_, actual_.get_row_count(), actual_.get_column_count(), failure_count_, compared_count_,
                  bad_rows_.begin, bad_rows_.end, bad_columns_.begin, bad_columns_.end, first_, worst_excess_, worst_));
}

std::vector<Index> sample_indices(Random& random, Index count, Index max_count) {
  std::vector<Index> indices(std::min(count, std::max<Index>(max_count, 2)));
  std::ranges::iota(indices, 0);
  if (std::ssize(indices) == count) return indices;
  std::generate(indices.begin() + 1, indices.end(), [&] { return sample_uniform_index(random, count); });
  indices.back() = count - 1;
  std::ranges::sort(indices);
  return indices;
}

}  // namespace rankwise::testing
