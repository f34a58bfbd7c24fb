#include "perf/report/axis.hpp"

#include <fmt/format.h>

#include <cmath>
#include <ranges>

namespace rankwise::perf {
namespace {

std::vector<double> list_linear_ticks(double low, double high, int max_count) {
  if (high <= low) return {low};
  const double step = round_tick_step((high - low) / max_count);
  std::vector<double> ticks;
  for (int index = 0; index <= max_count; ++index) {
    const double tick = (std::ceil(low / step) + index) * step;
    if (tick <= high) ticks.push_back(tick);
  }
  return ticks;
}

std::vector<double> list_decade_ticks(double low, double high, std::initializer_list<double> digits) {
  std::vector<double> ticks;
  for (auto exponent = static_cast<int>(std::floor(std::log10(low))); exponent <= std::log10(high); ++exponent) {
    for (const double digit : digits) {
      const double tick = digit * std::pow(10, exponent);
      if (tick >= low && tick <= high) ticks.push_back(tick);
    }
  }
  return ticks;
}

}  // namespace

double round_tick_step(double min_step) {
  const double power = std::pow(10, std::floor(std::log10(min_step)));
  for (const double digit : {1, 2, 5}) {
    if (digit * power >= min_step) return digit * power;
  }
  return 10 * power;
}

std::vector<double> list_tick_values(double low, double high, AxisScale scale, int max_count) {
  // Over a narrow range, a logarithmic axis is nearly linear, and has too few round values of its own.
  constexpr double kMinLogarithmicRatio = 5;
  if (scale == AxisScale::linear || high < kMinLogarithmicRatio * low) return list_linear_ticks(low, high, max_count);
  for (const std::vector<double>& ticks :
       {list_decade_ticks(low, high, {1, 1.5, 2, 3, 5, 7}), list_decade_ticks(low, high, {1, 2, 5})}) {
    if (std::ssize(ticks) <= max_count) return ticks;
  }
  const std::vector<double> decades = list_decade_ticks(low, high, {1});
  return decades | std::views::stride(1 + std::ssize(decades) / (max_count + 1)) | std::ranges::to<std::vector>();
}

std::string format_tick_value(double value) {
  std::string text = fmt::format("{:.9f}", value);
  text.erase(text.find_last_not_of('0') + 1);
  if (text.ends_with('.')) text.pop_back();
  return text;
}

}  // namespace rankwise::perf
