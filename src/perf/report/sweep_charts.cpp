// The bar charts of a sweep.

#include "perf/report/sweep_charts.hpp"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "perf/report/bar_chart.hpp"
#include "perf/report/table.hpp"

namespace rankwise::perf {
namespace {

/// Adds a row for each size of each series, grouped by size. Calls `make_bar` for the points that ran.
void add_size_bars(BarChart& chart, std::span<const SweepSeries> all_series, const std::string& case_name,
                   const std::function<BarChart::Bar(const CaseMeasurement&)>& make_bar) {
  std::multimap<int, std::pair<BarChart::Row, BarChart::Bar>> rows_by_size;
  for (const SweepSeries& series : all_series) {
    if (!series.has_case(case_name)) continue;
    for (const SizeResult& size : series.sizes) {
      const CaseMeasurement* point = size.find_point(case_name);
      const std::string suffix = series.label.empty() ? "" : ", " + truncate_label(series.label);
      const BarChart::Bar missing{.label = size.method == MeasurementKind::predicted ? "no prediction" : "failed"};
      rows_by_size.insert({size.tp_size,
                           {{fmt::format("tp {}{}", size.tp_size, suffix), size.get_kind(case_name)},
                            point == nullptr ? missing : make_bar(*point)}});
    }
  }
  for (const auto& [row, bar] : rows_by_size | std::views::values) {
    chart.rows.push_back(row);
    chart.panels.front().bars.push_back(bar);
  }
}

BarChart::Bar make_heads_bar(const SizeResult& size) {
  std::vector<std::pair<Index, RankHeads>> active_ranks;
  for (const auto& [rank, heads] : std::views::enumerate(size.heads)) {
    if (!heads.query.empty()) active_ranks.emplace_back(rank, heads);
  }
  const auto shares_kv_head_with_next = [&](std::size_t index) {
    return index + 1 < active_ranks.size() &&
           active_ranks[index].second.kv.end > active_ranks[index + 1].second.kv.begin;
  };
  BarChart::Bar bar;
  for (std::size_t index = 0; index < active_ranks.size(); ++index) {
    const auto& [rank, heads] = active_ranks[index];
    const bool is_replicated = (index > 0 && shares_kv_head_with_next(index - 1)) || shares_kv_head_with_next(index);
    bar.segments.push_back(
        {static_cast<double>(heads.query.size()), is_replicated ? kOrange : kBlue, fmt::to_string(rank)});
  }
  const std::size_t idle_count = size.heads.size() - active_ranks.size();
  if (idle_count > 0) bar.label = fmt::format("{} with none", idle_count);
  return bar;
}

}  // namespace

std::string make_chart_file_name(std::string_view topic, std::string_view subject) {
  std::string name = fmt::format("{}-{}.svg", topic, subject);
  std::ranges::replace(name, ':', '-');
  return name;
}

ChartFile make_time_chart(std::span<const SweepSeries> all_series, const BenchCase& bench_case) {
  BarChart chart{.title = "Step time by category",
                 .legend = {{"products", kBlue},
                            {"attention", kSky},
                            {"all-reduce", kVermilion},
                            {"waiting", kPurple},
                            {"other", kSilver}},
                 .panels = {{.axis_title = "milliseconds"}}};
  add_size_bars(chart, all_series, bench_case.name, [&](const CaseMeasurement& point) {
    BarChart::Bar bar{.label = format_significant(point.ms)};
    for (const auto& [category, entry] : std::views::zip(kCostCategories, chart.legend)) {
      const double ms = point.breakdown_ms[category];
      bar.segments.push_back({ms, entry.color, fmt::format("{:.0f}%", 100 * ms / point.ms)});
    }
    return bar;
  });
  return {make_chart_file_name("time", bench_case.name), chart.title, "In " + describe_case(bench_case),
          chart.render_svg()};
}

ChartFile make_memory_chart(std::span<const SweepSeries> all_series, const BenchCase& bench_case) {
  const bool uses_gibibytes = std::ranges::any_of(
      all_series | std::views::transform(&SweepSeries::sizes) | std::views::join, [&](const SizeResult& size) {
        const CaseMeasurement* point = size.find_point(bench_case.name);
        return point != nullptr && point->memory.peak_bytes >= Index{1} << 30;
      });
  const auto to_axis_units = [&](Index bytes) {
    return std::ldexp(static_cast<double>(bytes), uses_gibibytes ? -30 : -20);
  };
  BarChart chart{.title = "Memory per rank",
                 .legend = {{"weights", kBlue}, {"KV cache", kGreen}, {"workspace and runtime", kSilver}},
                 .panels = {{.axis_title = uses_gibibytes ? "GiB" : "MiB"}}};
  add_size_bars(chart, all_series, bench_case.name, [&](const CaseMeasurement& point) {
    const double weights = to_axis_units(point.memory.weight_bytes);
    const double kv = to_axis_units(point.memory.kv_bytes);
    const double peak = to_axis_units(point.memory.peak_bytes);
    return BarChart::Bar{{{weights, kBlue}, {kv, kGreen}, {std::max(0.0, peak - weights - kv), kSilver}},
                         format_significant(peak)};
  });
  return {make_chart_file_name("memory", bench_case.name), chart.title,
          "The highest peak of any rank, in " + describe_case(bench_case), chart.render_svg()};
}

ChartFile make_heads_chart(const SweepSeries& series) {
  BarChart chart{.title = "Heads by rank",
                 .legend = {{"KV heads on this rank only", kBlue}, {"a KV head is replicated", kOrange}},
                 .panels = {{.axis_title = "query heads"}}};
  BarChart::Panel& panel = chart.panels.front();
  if (!series.query_counts_by_kv_head.empty()) {
    chart.rows.push_back({"KV head"});
    BarChart::Bar& bar = panel.bars.emplace_back();
    for (const auto& [kv_head, query_count] : series.query_counts_by_kv_head) {
      bar.segments.push_back({static_cast<double>(query_count), kSilver, fmt::to_string(kv_head)});
      panel.tick_step = query_count;
    }
  }
  for (int previous_size = 0; const SizeResult& size : series.sizes) {
    if (std::exchange(previous_size, size.tp_size) == size.tp_size) continue;
    chart.rows.push_back({fmt::format("tp {}", size.tp_size)});
    panel.bars.push_back(make_heads_bar(size));
  }
  return {"heads.svg", chart.title,
          fmt::format("In the first layer{}; a rank holds the KV heads of its query heads",
                      series.label.empty() ? "" : " of " + series.label),
          chart.render_svg()};
}

}  // namespace rankwise::perf
