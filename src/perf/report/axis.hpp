#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace rankwise::perf {

enum class AxisScale : std::uint8_t { linear, logarithmic };

/// Returns the smallest value of the form {1, 2, 5} * 10^n that is at least `min_step`.
double round_tick_step(double min_step);

/// Returns round values in [low, high], in ascending order, about `max_count` at most.
std::vector<double> list_tick_values(double low, double high, AxisScale scale, int max_count);

/// Formats a tick in decimal notation, never with an exponent, so that all ticks of an axis look alike.
std::string format_tick_value(double value);

}  // namespace rankwise::perf
