#include "perf/report/summary.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <random>

namespace rankwise::testing {
namespace {

using Catch::Matchers::ContainsSubstring;
using BreakdownsBySize = std::map<int, std::vector<TimeBreakdown>>;

/// Summarizes a sweep with one run for each of the breakdowns, in milliseconds.
std::string summarize_runs(const BreakdownsBySize& runs_by_size, int core_count = 8) {
  perf::SweepSeries series{.cases = {BenchCase("decode:1:1")}};
  for (const auto& [tp_size, runs] : runs_by_size) {
    const Json rank{
        {"weight_bytes", 0}, {"kv_bytes", 0}, {"peak_memory_bytes", 0}, {"shares_device", tp_size > core_count}};
    std::vector<Json> lines;
    for (const TimeBreakdown& run : runs) {
      lines.push_back({{"case", "decode:1:1"},
                       {"ms", run.get_total()},
                       {"breakdown_ms", serialize_breakdown(run)},
                       {"ranks", Json::array({rank})}});
    }
    series.sizes.push_back({.tp_size = tp_size,
                            .points = {perf::combine_bench_lines(lines, static_cast<int>(lines.size()))},
                            .kv_replication = tp_size > 2 ? 2.0 : 1.0});
  }
  series.compute_speedups();
  return perf::summarize_scaling(series, series.cases.front());
}

/// 8 ms of GEMMs, 4 ms of attention and 1 ms of other work.
constexpr TimeBreakdown kBaseline{8, 4, 0, 0, 1};

std::string summarize_size_four(const TimeBreakdown& run, int core_count = 8) {
  return summarize_runs({{1, {kBaseline, kBaseline}}, {4, {run, run}}}, core_count);
}

TEST_CASE("the bottleneck is the category that is furthest from its ideal, and not the largest") {
  CHECK_THAT(summarize_size_four({2, 1, 1.5, 0, 0.5}),
             ContainsSubstring("2.60× as fast as at size 1 (95% interval 2.60-2.60; 65% efficiency)") &&
                 ContainsSubstring("the all-reduces: 1.50 ms over the ideal, in a step of 5.00 ms"));
  CHECK_THAT(summarize_size_four({2, 1.9, 0.5, 0, 0.25}), ContainsSubstring("KV cache is replicated 2 times"));
  CHECK_THAT(summarize_size_four({2, 1, 0.2, 0.9, 0.25}), ContainsSubstring("waiting for the slowest"));
  CHECK_THAT(summarize_size_four({2, 1, 0.1, 0, 0.25}), ContainsSubstring("Nothing limits"));
  CHECK_THAT(summarize_size_four({1, 1, 0.1, 0, 0.25}), ContainsSubstring("past the ideal"));
  CHECK_THAT(summarize_size_four({2, 1, 9, 0, 1}, 2), ContainsSubstring("ranks share a core"));
}

TEST_CASE("no bottleneck is named from one run, from overlapping intervals or from noise") {
  const auto summarize = [](const std::vector<TimeBreakdown>& runs) {
    return summarize_runs({{1, std::vector(runs.size(), kBaseline)}, {4, runs}});
  };
  CHECK_THAT(summarize({{2, 1, 2, 0, 1}}),
             ContainsSubstring("no confidence interval") && !ContainsSubstring("limited by"));
  CHECK_THAT(summarize({{2, 1, 2, 1, 1}, {2, 1, 1, 2, 1}, {2, 1, 2, 1, 1}}),
             ContainsSubstring("do not single out") && !ContainsSubstring("limited by"));
  CHECK_THAT(summarize({{2, 1, 31, 0, 1}, {2, 1, 304, 0, 1}, {2, 1, 90, 0, 1}}),
             ContainsSubstring("too noisy") && ContainsSubstring("at size 4, the repeats disagree") &&
                 !ContainsSubstring("limited by"));
}

TEST_CASE("the summary names the fastest size, and the sizes that tie with it") {
  const std::vector<TimeBreakdown> fast{{5.0}, {5.1}, {5.2}};
  const std::vector<TimeBreakdown> nearly_as_fast{{5.1}, {5.2}, {5.3}};
  const std::vector<TimeBreakdown> slow{{9.0}, {9.1}, {9.2}};
  CHECK_THAT(summarize_runs({{1, slow}, {2, fast}, {8, slow}}), ContainsSubstring("The fastest size is 2."));
  CHECK_THAT(summarize_runs({{1, slow}, {2, fast}, {4, nearly_as_fast}, {8, slow}}),
             ContainsSubstring("at size 2, but not significantly below that at size 4."));
}

TEST_CASE("random noise rarely makes the summary name a wrong bottleneck") {
  constexpr int kSweepCount = 300;
  std::mt19937 random(15);
  int correct_count = 0;
  int wrong_count = 0;
  for (int sweep = 0; sweep < kSweepCount; ++sweep) {
    std::lognormal_distribution noise(0.0, 0.3 * sweep / kSweepCount + 0.001);
    BreakdownsBySize runs{{1, std::vector(3, kBaseline)}, {4, std::vector<TimeBreakdown>(3, {2.8, 1, 1, 0.8, 0.25})}};
    for (auto& [tp_size, breakdowns] : runs) {
      for (TimeBreakdown& breakdown : breakdowns) {
        for (const CostCategory category : kCostCategories) breakdown[category] *= noise(random);
      }
    }
    const std::string summary = summarize_runs(runs);
    if (summary.contains("limited by")) {
      ++(summary.contains("limited by the all-reduces") ? correct_count : wrong_count);
    }
  }
  CHECK(correct_count >= kSweepCount / 20);
  CHECK(wrong_count <= kSweepCount / 100);
}

}  // namespace
}  // namespace rankwise::testing
