#include "perf/report/summary.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <ranges>

#include "perf/report/table.hpp"

namespace rankwise::perf {
namespace {

constexpr double kNearIdealEfficiency = 0.9;

/// A size at which a case ran, and its measurement.
struct SizePoint {
  const SizeResult* size = nullptr;
  const CaseMeasurement* point = nullptr;

  int get_tp_size() const { return size->tp_size; }
  double get_ms() const { return point->ms; }
  bool is_noisy() const { return is_noise(point->repeats.warning); }
  bool is_predicted() const { return size->method == MeasurementKind::predicted; }
};

/// Returns "size 2" or "sizes 2, 4 and 8".
std::string format_size_list(std::span<const SizePoint> points) {
  const auto sizes = points | std::views::transform(&SizePoint::get_tp_size);
  if (sizes.size() == 1) return fmt::format("size {}", sizes.front());
  return fmt::format("sizes {} and {}", fmt::join(sizes | std::views::take(sizes.size() - 1), ", "), sizes.back());
}

/// Returns the interval of the time of `first` divided by that of `second`. A prediction has no sampling error.
std::optional<Interval> estimate_time_ratio(SizePoint first, SizePoint second) {
  const double ratio = first.get_ms() / second.get_ms();
  if (first.is_predicted() && second.is_predicted()) return Interval{ratio, ratio};
  return estimate_ratio(first.point->repeats.list_ms(), second.point->repeats.list_ms())
      .transform([&](Interval interval) { return interval.extend_to(ratio); });
}

std::string_view describe_category(CostCategory category) {
  switch (category) {
    case CostCategory::gemm: return "the GEMMs, which do not shrink in proportion";
    case CostCategory::attention: return "attention, which does not shrink in proportion";
    case CostCategory::all_reduce: return "the all-reduces";
    case CostCategory::waiting: return "ranks waiting for the slowest";
    case CostCategory::other: break;
  }
  return "the work that every rank repeats";
}

/// Returns true if `category` exceeds its ideal time by significantly more than each other category does.
bool is_significant_bottleneck(SizePoint baseline, SizePoint target, CostCategory category) {
  if (target.is_predicted()) return true;
  // An excess is linear in the breakdown, so the difference of two excesses is a difference of two sample means.
  const auto list_leads = [&](SizePoint sample, CostCategory other) {
    std::vector<double> leads;
    for (const TimedRun& run : sample.point->repeats.runs) {
      if (run.is_discarded || !run.breakdown_ms) continue;
      leads.push_back(((*run.breakdown_ms)[category] - (*run.breakdown_ms)[other]) * sample.get_tp_size());
    }
    return leads;
  };
  return std::ranges::all_of(kCostCategories, [&](CostCategory other) {
    const auto lead = estimate_mean_difference(list_leads(target, other), list_leads(baseline, other));
    return other == category || (lead && lead->low > 0);
  });
}

/// The bottleneck is the category whose time most exceeds the baseline's divided by the ratio of the sizes.
std::string describe_bottleneck(SizePoint baseline, SizePoint target) {
  const double size_ratio = 1.0 * baseline.get_tp_size() / target.get_tp_size();
  const std::optional<Interval> speedup = estimate_time_ratio(baseline, target);
  if (!speedup) return "A single run has no confidence interval, so no bottleneck is named; use --repeat.";
  const Interval efficiency = speedup->scale(size_ratio);
  if (efficiency.low > 1 / kNearIdealEfficiency) return "That is past the ideal: smaller shards may fit in a cache.";
  if (efficiency.low >= kNearIdealEfficiency) return "Nothing limits scaling much at this size.";

  TimeBreakdown excess = target.point->breakdown_ms;
  excess.add_scaled(baseline.point->breakdown_ms, -size_ratio);
  const CostCategory worst =
      std::ranges::max(kCostCategories, {}, [&](CostCategory category) { return excess[category]; });
  if (efficiency.high >= kNearIdealEfficiency || !is_significant_bottleneck(baseline, target, worst)) {
    return "The confidence intervals do not single out a bottleneck; raise --repeat to narrow them.";
  }
  const double replication = target.size->kv_replication;
  const bool is_kv_replicated = worst == CostCategory::attention && replication > baseline.size->kv_replication;
  return fmt::format("Scaling {} limited by {}{}: {} ms over the ideal, in a step of {} ms.",
                     is_modeled(target.size->method) ? "would be" : "is", describe_category(worst),
                     is_kv_replicated ? fmt::format(" as the KV cache is replicated {:.2g} times", replication) : "",
                     format_significant(excess[worst]), format_significant(target.get_ms()));
}

std::string describe_speedup(SizePoint baseline, SizePoint target, std::string_view subject) {
  const CaseMeasurement& point = *target.point;
  const std::string_view modeled_verb = target.is_predicted() ? "is predicted to run" : "is projected to run";
  const std::string interval =
      point.speedup_interval ? fmt::format("95% interval {}; ", format_interval(point.speedup_interval)) : "";
  return fmt::format("At size {}, {} {} {:.2f}× as fast as at size {} ({}{:.0f}% efficiency).", target.get_tp_size(),
                     subject, is_modeled(target.size->method) ? modeled_verb : "runs", point.speedup,
                     baseline.get_tp_size(), interval, 100 * point.efficiency);
}

std::string describe_fastest_size(std::vector<SizePoint> points) {
  const std::string_view verb = is_modeled(points.back().size->method) ? "would be" : "is";
  std::erase_if(points, std::mem_fn(&SizePoint::is_noisy));
  const SizePoint fastest = std::ranges::min(points, {}, &SizePoint::get_ms);
  const bool has_intervals = estimate_time_ratio(fastest, fastest).has_value();
  if (!has_intervals) return fmt::format("The lowest time {} at size {}.", verb, fastest.get_tp_size());
  std::erase_if(points, [&](SizePoint other) {
    const std::optional<Interval> ratio = estimate_time_ratio(other, fastest);
    return other.size == fastest.size || (ratio && ratio->low > 1);
  });
  if (points.empty()) return fmt::format("The fastest size {} {}.", verb, fastest.get_tp_size());
  return fmt::format("The lowest time {} at size {}, but not significantly below that at {}.", verb,
                     fastest.get_tp_size(), format_size_list(points));
}

/// Returns a clause such as "at sizes 1 and 2, the repeats disagree" for each warning among `points`.
std::string describe_warnings(std::vector<SizePoint> points) {
  const auto get_warning = [](SizePoint sample) { return sample.point->repeats.warning; };
  std::erase_if(points, [&](SizePoint sample) { return get_warning(sample) == TimingWarning::none; });
  std::ranges::stable_sort(points, std::greater{}, get_warning);
  const auto has_same_warning = [&](SizePoint a, SizePoint b) { return get_warning(a) == get_warning(b); };
  std::vector<std::string> clauses;
  for (const auto group : points | std::views::chunk_by(has_same_warning)) {
    clauses.push_back(fmt::format("at {}, {}", format_size_list(group), describe_warning(get_warning(group.front()))));
  }
  return fmt::to_string(fmt::join(clauses, "; "));
}

/// `points` is the baseline followed by at least one larger size.
std::string summarize_points(const std::vector<SizePoint>& points, std::string_view subject) {
  const SizePoint baseline = points.front();
  const SizePoint largest = points.back();
  const std::string warnings = describe_warnings(points);
  if (baseline.is_noisy() || largest.is_noisy()) {
    return fmt::format("The machine is too noisy for a conclusion about {}: {}. Stop other work, or raise --repeat.",
                       subject, warnings);
  }
  const bool has_noise = std::ranges::any_of(points, &SizePoint::is_noisy);
  return fmt::format(
      "{} {} {}{}", describe_speedup(baseline, largest, subject), describe_bottleneck(baseline, largest),
      describe_fastest_size(points),
      warnings.empty() ? "" : fmt::format(" {}: {}.", has_noise ? "That leaves out noisy sizes" : "Note", warnings));
}

std::optional<SizePoint> find_reliable_point(const SizeResult& size, const std::string& case_name) {
  const SizePoint sample{&size, size.find_point(case_name)};
  if (sample.point == nullptr || sample.point->shares_device || sample.is_noisy()) return std::nullopt;
  return sample;
}

std::optional<std::string> compare_two_series(const SweepSeries& series, const SweepSeries& reference,
                                              const std::string& case_name) {
  for (const auto& [size, reference_size] :
       std::views::cartesian_product(std::views::reverse(series.sizes), reference.sizes)) {
    if (size.tp_size != reference_size.tp_size) continue;
    const std::optional<SizePoint> first = find_reliable_point(size, case_name);
    const std::optional<SizePoint> second = find_reliable_point(reference_size, case_name);
    if (!first || !second) continue;
    const std::optional<Interval> ratio = estimate_time_ratio(*first, *second);
    const bool is_estimate = is_modeled(size.method) || is_modeled(reference_size.method);
    std::string evidence;
    if (ratio && !first->is_predicted()) {
      evidence =
          fmt::format(" (95% interval {}{})", format_interval(ratio), ratio->contains(1) ? "; not significant" : "");
    }
    return fmt::format("At size {}, {} {} {:.2f}× the time of {}{}.", size.tp_size, series.label,
                       is_estimate ? "would take" : "takes", first->get_ms() / second->get_ms(), reference.label,
                       evidence);
  }
  return std::nullopt;
}

}  // namespace

std::string summarize_scaling(const SweepSeries& series, const BenchCase& bench_case) {
  const std::string description = describe_case(bench_case);
  const SizeResult* baseline = series.find_baseline(bench_case.name);
  if (baseline == nullptr) return fmt::format("No size ran {}.", description);

  std::vector<std::string> sentences;
  bool has_oversubscribed_size = false;
  for (const bool is_modeled_group : {false, true}) {
    std::vector<SizePoint> points{{baseline, baseline->find_point(bench_case.name)}};
    for (const SizeResult& size : series.sizes) {
      const CaseMeasurement* point = size.find_point(bench_case.name);
      if (point == nullptr || size.tp_size <= baseline->tp_size || is_modeled(size.method) != is_modeled_group) {
        continue;
      }
      has_oversubscribed_size |= point->shares_device;
      if (!point->shares_device) points.push_back({&size, point});
    }
    if (points.size() > 1) sentences.push_back(summarize_points(points, sentences.empty() ? description : "it"));
  }
  if (!sentences.empty()) return fmt::to_string(fmt::join(sentences, " "));
  if (has_oversubscribed_size) {
    return fmt::format(
        "Scaling is limited by the available hardware: past size {}, ranks share a core or a GPU. Add devices, or use "
        "--project.",
        baseline->tp_size);
  }
  return fmt::format("Only size {} has a time for {}, so there is no scaling to judge.", baseline->tp_size,
                     description);
}

std::string compare_series(std::span<const SweepSeries> all_series, const BenchCase& bench_case) {
  std::vector<std::string> sentences;
  for (const SweepSeries& series : all_series.subspan(1)) {
    if (auto sentence = compare_two_series(series, all_series.front(), bench_case.name)) {
      sentences.push_back(std::move(*sentence));
    }
  }
  return fmt::to_string(fmt::join(sentences, " "));
}

}  // namespace rankwise::perf
