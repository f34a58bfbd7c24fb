#pragma once

#include <span>
#include <string>
#include <vector>

#include "perf/sweep/results.hpp"

namespace rankwise::perf {

/// A chart whose title and caption are separate from its image, as a paper needs them.
struct ChartFile {
  std::string file_name;
  std::string title;
  std::string caption;
  std::string svg;
};

/// Returns the charts of speed-up, efficiency, and throughput against latency. With several series, a chart has a line
/// for each. With one, it has a line for each case of the same context length, so those cases have the same charts.
std::vector<ChartFile> make_scaling_charts(std::span<const SweepSeries> all_series, const BenchCase& bench_case);

ChartFile make_time_chart(std::span<const SweepSeries> all_series, const BenchCase& bench_case);
ChartFile make_memory_chart(std::span<const SweepSeries> all_series, const BenchCase& bench_case);
ChartFile make_heads_chart(const SweepSeries& series);

/// Returns a name such as "time-decode-1-512.svg".
std::string make_chart_file_name(std::string_view topic, std::string_view subject);

}  // namespace rankwise::perf
