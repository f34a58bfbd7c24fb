// The line charts of a sweep.

#include <algorithm>
#include <functional>
#include <ranges>

#include "perf/report/line_chart.hpp"
#include "perf/report/sweep_charts.hpp"

namespace rankwise::perf {
namespace {

/// One line of the charts: one case of one series.
struct LineSource {
  std::string name;
  std::size_t style_index = 0;  ///< Depends on `name` alone, so that a line has one color in every chart.
  const SweepSeries* series = nullptr;
  const BenchCase* bench_case = nullptr;
};

std::string get_workload_name(const BenchCase& bench_case) {
  const std::string phase = bench_case.name.substr(0, bench_case.name.find(':'));
  const bool is_single_prompt = bench_case.phase == Phase::prefill && bench_case.lengths.size() == 1;
  return is_single_prompt ? phase : fmt::format("{}, batch {}", phase, bench_case.lengths.size());
}

std::vector<LineSource> list_line_sources(std::span<const SweepSeries> all_series, const BenchCase& selected_case) {
  std::vector<LineSource> sources;
  if (all_series.size() > 1) {
    for (const SweepSeries& series : all_series) {
      sources.push_back({truncate_label(series.label), sources.size(), &series, &selected_case});
    }
  } else {
    std::map<std::string, std::size_t> style_indices;
    for (const BenchCase& bench_case : all_series.front().cases) {
      const auto& [name, index] = *style_indices.try_emplace(get_workload_name(bench_case), style_indices.size()).first;
      if (bench_case.lengths.back() == selected_case.lengths.back()) {
        sources.push_back({name, index, &all_series.front(), &bench_case});
      }
    }
  }
  std::erase_if(sources, [](const LineSource& source) {
    return source.series->find_baseline(source.bench_case->name) == nullptr;
  });
  return sources;
}

using PointMaker = std::function<LineChart::DataPoint(int tp_size, const CaseMeasurement&)>;

std::vector<LineChart::Line> make_lines(std::span<const LineSource> sources, const PointMaker& make_point) {
  std::vector<LineChart::Line> lines;
  for (const auto& [name, style_index, series, bench_case] : sources) {
    LineChart::Line& line = lines.emplace_back(name, style_index);
    for (const SizeResult& size : series->sizes) {
      const CaseMeasurement* point = size.find_point(bench_case->name);
      if (point == nullptr) continue;
      line.points.emplace_back(make_point(size.tp_size, *point)).kind = size.get_kind(bench_case->name);
    }
  }
  return lines;
}

/// Returns a chart with tp_size on the x axis. A tick has a footnote mark if all of its points have the same kind.
LineChart make_size_chart(std::string title, LineChart::Axis y_axis, std::vector<LineChart::Line> lines) {
  LineChart chart{std::move(title), {"tensor-parallel size"}, std::move(y_axis), std::move(lines)};
  std::map<double, std::set<MeasurementKind>> kinds_by_size;
  for (const LineChart::Line& line : chart.lines) {
    for (const LineChart::DataPoint& point : line.points) kinds_by_size[point.x].insert(point.kind);
  }
  for (const auto& [tp_size, kinds] : kinds_by_size) {
    const MeasurementKind kind = kinds.size() == 1 ? *kinds.begin() : MeasurementKind::measured;
    chart.x_axis.ticks[tp_size] = append_footnote_mark(format_tick_value(tp_size), kind);
  }
  return chart;
}

std::set<int> list_baseline_sizes(std::span<const LineSource> sources) {
  std::set<int> sizes;
  for (const LineSource& source : sources) sizes.insert(source.series->find_baseline(source.bench_case->name)->tp_size);
  return sizes;
}

LineChart make_speedup_chart(std::span<const LineSource> sources) {
  const auto make_point = [](int tp_size, const CaseMeasurement& point) {
    return LineChart::DataPoint{1.0 * tp_size, point.speedup, point.speedup_interval};
  };
  LineChart chart =
      make_size_chart("Speed-up", {"speed-up", AxisScale::logarithmic, "×"}, make_lines(sources, make_point));
  const double max_size = chart.x_axis.ticks.rbegin()->first;
  for (const double baseline : list_baseline_sizes(sources)) {
    chart.ideal_segments.push_back({{baseline, 1}, {max_size, max_size / baseline}});
  }
  return chart;
}

LineChart make_efficiency_chart(std::span<const LineSource> sources) {
  const auto make_point = [](int tp_size, const CaseMeasurement& point) {
    const double factor = 100.0 * point.baseline_tp_size / tp_size;
    return LineChart::DataPoint{
        1.0 * tp_size, factor * point.speedup,
        point.speedup_interval.transform([&](Interval speedup) { return speedup.scale(factor); })};
  };
  LineChart chart =
      make_size_chart("Efficiency", {"efficiency", AxisScale::linear, "%"}, make_lines(sources, make_point));
  chart.ideal_segments = {{{chart.x_axis.ticks.begin()->first, 100}, {chart.x_axis.ticks.rbegin()->first, 100}}};
  return chart;
}

LineChart make_throughput_chart(std::span<const LineSource> sources) {
  const auto make_point = [](int tp_size, const CaseMeasurement& point) {
    return LineChart::DataPoint{
        .x = point.ms, .y = point.tokens_per_second / tp_size, .label = fmt::to_string(tp_size)};
  };
  const bool is_gpu = std::ranges::all_of(sources, [](const LineSource& source) { return source.series->is_gpu; });
  const std::string device = is_gpu ? "GPU" : "rank";
  return {fmt::format("Throughput per {} against latency", device),
          {"milliseconds per step"},
          {"tokens/s per " + device},
          make_lines(sources, make_point)};
}

}  // namespace

std::vector<ChartFile> make_scaling_charts(std::span<const SweepSeries> all_series, const BenchCase& bench_case) {
  const std::vector<LineSource> sources = list_line_sources(all_series, bench_case);
  if (sources.empty()) return {};
  const bool is_overlay = all_series.size() > 1;
  const std::string subject = is_overlay ? bench_case.name : fmt::to_string(bench_case.lengths.back());
  const std::string scope =
      is_overlay ? "In " + describe_case(bench_case) : fmt::format("At a context of {} tokens", subject);
  const std::set<int> baselines = list_baseline_sizes(sources);
  const std::string baseline =
      baselines.size() == 1 ? fmt::format("size {}", *baselines.begin()) : "each line's smallest size";

  const auto make_file = [&](std::string_view topic, const LineChart& chart, std::string_view details) {
    const bool has_error_bars =
        std::ranges::any_of(chart.lines | std::views::transform(&LineChart::Line::points) | std::views::join,
                            [](const LineChart::DataPoint& point) { return point.y_interval.has_value(); });
    return ChartFile{make_chart_file_name(topic, subject), chart.title,
                     fmt::format("{}; {}{}", scope, details, has_error_bars ? "; bars are 95% intervals" : ""),
                     chart.render_svg()};
  };
  return {make_file("speed-up", make_speedup_chart(sources), "relative to " + baseline),
          make_file("efficiency", make_efficiency_chart(sources), "relative to " + baseline),
          make_file("throughput", make_throughput_chart(sources), "labels are sizes; upper left is better")};
}

}  // namespace rankwise::perf
