#pragma once

// Combines repeated runs of one case, and decides which of them to trust.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.hpp"
#include "perf/measure/statistics.hpp"
#include "perf/model/cost.hpp"

namespace rankwise {

/// Why a time is unreliable, in ascending order of severity.
enum class TimingWarning : std::uint8_t { none, above_roofline, inconsistent_repeats, unsteady_steps, cpu_contention };

/// Returns the warning's name in JSON and CSV files.
std::string_view to_string(TimingWarning warning);
/// Throws unless `name` is a result of `to_string`.
TimingWarning parse_timing_warning(std::string_view name);
/// Returns a clause such as "other processes took CPU time from the ranks".
std::string_view describe_warning(TimingWarning warning);
/// A time above the roofline may be reproducible, as when the weights fit in a CPU cache, so it is not noise.
constexpr bool is_noise(TimingWarning warning) { return warning > TimingWarning::above_roofline; }

/// One run of a case: about a second of consecutive steps.
struct TimedRun {
  double ms = 0;  ///< The median of `samples_ms`.
  std::optional<double> p10_ms;
  std::optional<double> p90_ms;
  std::optional<double> roofline_ms;
  std::optional<double> cpu_wait_fraction;
  std::optional<TimeBreakdown> breakdown_ms;
  std::vector<double> samples_ms;
  std::string date;
  bool is_discarded = false;  ///< Set by `summarize_repeats`.
};

/// Reads a line of `bench --json` or a result of `serialize_timed_run`. Only "ms" is required.
TimedRun parse_timed_run(const Json& json);
Json serialize_timed_run(const TimedRun& run);
/// Returns an object of `scale * breakdown` by category.
Json serialize_breakdown(const TimeBreakdown& breakdown, double scale = 1);
/// Returns [low, high], or null.
Json serialize_interval(const std::optional<Interval>& interval);
/// Returns nullopt if `key` is absent or null. Throws if it is not a number.
std::optional<double> find_number(const Json& object, const char* key);

/// All runs of one case, in the order in which they ran.
struct Repeats {
  std::vector<TimedRun> runs;
  TimingWarning warning = TimingWarning::none;

  /// Returns the times of the runs that are not discarded.
  std::vector<double> list_ms() const;
  /// Returns the index of the run whose time is the median of `list_ms`.
  std::size_t find_median_run() const;
  /// Returns the 95% confidence interval of the time, or nullopt for a single run.
  std::optional<Interval> estimate_ms() const;
};

/// Keeps the runs with the least severe warnings, at least `repeat_count` of them, and discards the others. The result
/// has the most severe warning among the kept runs. Oversubscribed ranks always contend, so they get no warning.
Repeats summarize_repeats(std::vector<TimedRun> runs, int repeat_count, bool is_oversubscribed);

/// A case with a warning runs again, until it has none or has run this many times in all. --repeat 1 asks for a single
/// run.
constexpr int get_max_run_count(int repeat_count) { return repeat_count == 1 ? 1 : 2 * repeat_count; }

}  // namespace rankwise
