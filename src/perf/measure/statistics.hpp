#pragma once

// 95% confidence intervals for small samples, from Student's t distribution.

#include <optional>
#include <span>

namespace rankwise {

struct Interval {
  double low = 0;
  double high = 0;

  bool contains(double value) const { return low <= value && value <= high; }
  Interval scale(double factor) const { return {low * factor, high * factor}; }
  /// Returns the smallest interval that contains this one and `value`.
  Interval extend_to(double value) const;
};

/// Returns Welch's interval for mean(first) - mean(second), or nullopt if either has fewer than two values.
std::optional<Interval> estimate_mean_difference(std::span<const double> first, std::span<const double> second);

/// Returns Welch's interval for the ratio of the geometric means. Values must be positive.
std::optional<Interval> estimate_ratio(std::span<const double> numerators, std::span<const double> denominators);

/// Returns the interval for the geometric mean of `values`, which must be positive.
std::optional<Interval> estimate_geometric_mean(std::span<const double> values);

}  // namespace rankwise
