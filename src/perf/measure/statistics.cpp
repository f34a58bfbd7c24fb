#include "perf/measure/statistics.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <ranges>
#include <vector>

namespace rankwise {
namespace {

/// Returns the 97.5% quantile of the t distribution. Rounding `degrees_of_freedom` down only widens an interval.
double get_t_quantile(double degrees_of_freedom) {
  constexpr std::array kQuantiles{12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228,
                                  2.201,  2.179, 2.160, 2.145, 2.131, 2.120, 2.110, 2.101, 2.093, 2.086};
  constexpr double kRoundingTolerance = 1e-9;
  const auto count = static_cast<std::size_t>(degrees_of_freedom + kRoundingTolerance);
  return kQuantiles.at(std::clamp<std::size_t>(count, 1, kQuantiles.size()) - 1);
}

struct SampleMean {
  double value = 0;
  double variance = 0;  ///< Of the mean: the squared standard error.
  double degrees_of_freedom = 0;
};

SampleMean compute_sample_mean(std::span<const double> values) {
  const auto count = static_cast<double>(values.size());
  const double mean = std::reduce(values.begin(), values.end()) / count;
  double squared_error = 0;
  for (const double value : values) squared_error += (value - mean) * (value - mean);
  return {mean, squared_error / (count - 1) / count, count - 1};
}

std::vector<double> take_logarithms(std::span<const double> values) {
  return values | std::views::transform([](double value) { return std::log(value); }) | std::ranges::to<std::vector>();
}

}  // namespace

Interval Interval::extend_to(double value) const { return {std::min(low, value), std::max(high, value)}; }

std::optional<Interval> estimate_mean_difference(std::span<const double> first, std::span<const double> second) {
  if (first.size() < 2 || second.size() < 2) return std::nullopt;
  const SampleMean a = compute_sample_mean(first);
  const SampleMean b = compute_sample_mean(second);
  const double difference = a.value - b.value;
  const double variance = a.variance + b.variance;
  if (variance == 0) return Interval{difference, difference};
  // The Welch-Satterthwaite equation.
  const double degrees_of_freedom = 1 / (std::pow(a.variance / variance, 2) / a.degrees_of_freedom +
                                         std::pow(b.variance / variance, 2) / b.degrees_of_freedom);
  const double margin = get_t_quantile(degrees_of_freedom) * std::sqrt(variance);
  return Interval{difference - margin, difference + margin};
}

std::optional<Interval> estimate_ratio(std::span<const double> numerators, std::span<const double> denominators) {
  return estimate_mean_difference(take_logarithms(numerators), take_logarithms(denominators))
      .transform([](Interval logarithm) { return Interval{std::exp(logarithm.low), std::exp(logarithm.high)}; });
}

std::optional<Interval> estimate_geometric_mean(std::span<const double> values) {
  // A denominator without variance reduces Welch's interval to the one-sample interval.
  return estimate_ratio(values, std::array{1.0, 1.0});
}

}  // namespace rankwise
