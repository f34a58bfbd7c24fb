#include "perf/measure/repeats.hpp"

#include <algorithm>
#include <array>
#include <functional>
#include <ranges>
#include <utility>

#include "core/error.hpp"

namespace rankwise {
namespace {

constexpr double kMaxCpuWaitFraction = 0.05;
/// Limits both p90 / p10 within a run, and high / low of the confidence interval over runs.
constexpr double kMaxSpreadRatio = 1.5;

struct WarningText {
  std::string_view name;
  std::string_view description;
};

/// Indexed by `TimingWarning`.
constexpr auto kWarningTexts = std::to_array<WarningText>(
    {{"none", ""},
     {"above_roofline", "the time is below the roofline's, so the weights fit in a cache or the limit is understated"},
     {"inconsistent_repeats", "the repeats disagree"},
     {"unsteady_steps", "step times vary widely within a run"},
     {"cpu_contention", "other processes took CPU time from the ranks"}});

TimingWarning find_run_warning(const TimedRun& run) {
  if (run.cpu_wait_fraction > kMaxCpuWaitFraction) return TimingWarning::cpu_contention;
  if (run.p10_ms && run.p90_ms > kMaxSpreadRatio * *run.p10_ms) return TimingWarning::unsteady_steps;
  return run.roofline_ms > run.ms ? TimingWarning::above_roofline : TimingWarning::none;
}

}  // namespace

std::string_view to_string(TimingWarning warning) { return kWarningTexts.at(std::to_underlying(warning)).name; }

TimingWarning parse_timing_warning(std::string_view name) {
  const auto* found = std::ranges::find(kWarningTexts, name, &WarningText::name);
  require(found != kWarningTexts.end(), "unknown \"warning\" '{:.40}'", name);
  return static_cast<TimingWarning>(found - kWarningTexts.begin());
}

std::string_view describe_warning(TimingWarning warning) {
  return kWarningTexts.at(std::to_underlying(warning)).description;
}

TimedRun parse_timed_run(const Json& json) {
  constexpr Interval kValidMs{1e-9, 1e12};
  TimedRun run{.ms = json.at("ms").get<double>(),
               .p10_ms = find_number(json, "p10_ms"),
               .p90_ms = find_number(json, "p90_ms"),
               .roofline_ms = find_number(json, "limit_ms"),
               .cpu_wait_fraction = find_number(json, "cpu_wait_fraction"),
               .samples_ms = json.value("samples_ms", std::vector<double>()),
               .date = json.value("date", ""),
               .is_discarded = json.value("discarded", false)};
  require(kValidMs.contains(run.ms), "\"ms\" must be from {:g} to {:g}, got {}", kValidMs.low, kValidMs.high, run.ms);
  if (!json.contains("breakdown_ms")) return run;
  TimeBreakdown& breakdown = run.breakdown_ms.emplace();
  for (const CostCategory category : kCostCategories) {
    breakdown[category] = json["breakdown_ms"].at(to_string(category));
    require(breakdown[category] >= 0 && breakdown[category] <= kValidMs.high,
            "\"breakdown_ms\" must hold times from 0 to {:g}, got {}", kValidMs.high, breakdown[category]);
  }
  return run;
}

Json serialize_timed_run(const TimedRun& run) {
  Json json{{"date", run.date},
            {"ms", run.ms},
            {"p10_ms", run.p10_ms},
            {"p90_ms", run.p90_ms},
            {"limit_ms", run.roofline_ms},
            {"cpu_wait_fraction", run.cpu_wait_fraction},
            {"discarded", run.is_discarded},
            {"samples_ms", run.samples_ms}};
  if (run.breakdown_ms) json["breakdown_ms"] = serialize_breakdown(*run.breakdown_ms);
  return json;
}

Json serialize_breakdown(const TimeBreakdown& breakdown, double scale) {
  Json json;
  for (const CostCategory category : kCostCategories) json[to_string(category)] = scale * breakdown[category];
  return json;
}

Json serialize_interval(const std::optional<Interval>& interval) {
  return interval ? Json{interval->low, interval->high} : Json();
}

std::optional<double> find_number(const Json& object, const char* key) {
  if (!object.contains(key) || object[key].is_null()) return std::nullopt;
  return object[key].get<double>();
}

std::vector<double> Repeats::list_ms() const {
  return runs | std::views::filter(std::not_fn(&TimedRun::is_discarded)) | std::views::transform(&TimedRun::ms) |
         std::ranges::to<std::vector>();
}

std::size_t Repeats::find_median_run() const {
  std::vector<double> times = list_ms();
  std::ranges::sort(times);
  const auto is_median = [&](const TimedRun& run) { return !run.is_discarded && run.ms == times[times.size() / 2]; };
  return std::ranges::find_if(runs, is_median) - runs.begin();
}

std::optional<Interval> Repeats::estimate_ms() const {
  return estimate_geometric_mean(list_ms()).transform(
      [&](Interval interval) { return interval.extend_to(runs[find_median_run()].ms); });
}

Repeats summarize_repeats(std::vector<TimedRun> runs, int repeat_count, bool is_oversubscribed) {
  Repeats repeats{std::move(runs)};
  if (is_oversubscribed) return repeats;
  auto warnings = repeats.runs | std::views::transform(find_run_warning) | std::ranges::to<std::vector>();
  std::ranges::sort(warnings);
  repeats.warning = warnings.at(std::min<std::size_t>(repeat_count, warnings.size()) - 1);
  for (TimedRun& run : repeats.runs) run.is_discarded = find_run_warning(run) > repeats.warning;
  if (const auto interval = repeats.estimate_ms(); interval && interval->high > kMaxSpreadRatio * interval->low) {
    repeats.warning = std::max(repeats.warning, TimingWarning::inconsistent_repeats);
  }
  return repeats;
}

}  // namespace rankwise
