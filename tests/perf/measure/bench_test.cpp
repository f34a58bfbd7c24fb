#include "perf/measure/bench.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <map>

#include "engine/tiny_engine.hpp"
#include "perf/measure/profiler.hpp"

namespace rankwise::testing {
namespace {

using Catch::Matchers::ContainsSubstring;

TEST_CASE("rounds are summarized by their median, extremes and deciles") {
  const BenchTimes times = summarize_rounds({7, 100, 3, 9, 1, 5, 8, 2, 10, 4, 6});
  CHECK(times.samples_ms == std::vector<double>{7, 100, 3, 9, 1, 5, 8, 2, 10, 4, 6});
  CHECK(times.min_ms == 1);
  CHECK(times.p10_ms == 2);
  CHECK(times.median_ms == 6);
  CHECK(times.p90_ms == 10);
  CHECK(times.max_ms == 100);
}

TEST_CASE("a message that is slower than a larger one is measured again, and marked if it stays slower") {
  std::map<Index, int> call_counts;
  const auto measure_seconds = [&](Index bytes) {
    const bool is_disturbed = (++call_counts[bytes] == 1 && bytes == 2) || bytes == 8;
    return is_disturbed ? 100.0 : static_cast<double>(bytes);
  };
  const auto points = measure_curve_points(std::array<Index, 5>{1, 2, 4, 8, 16}, measure_seconds);
  CHECK(call_counts == std::map<Index, int>{{1, 1}, {2, 2}, {4, 1}, {8, 4}, {16, 1}});
  for (const AllReduceCurve::Point& point : points) {
    CHECK(point.is_noisy == (point.bytes == 8));
    CHECK(point.seconds == (point.bytes == 8 ? 100 : static_cast<double>(point.bytes)));
  }
}

DEVICE_TEST("a case is timed over several rounds, or rejected if its batch does not fit", "") {
  const TinyModel files("llama/plain");
  const LoadedModel model = load_model(files, device);
  for (const char* text : {"decode:3:60-200", "prefill:2:40"}) {
    const auto start = std::chrono::steady_clock::now();
    const BenchTimes times = time_case(model, BenchCase(text), {}, {});
    const std::chrono::duration<double, std::milli> elapsed = std::chrono::steady_clock::now() - start;
    CHECK(times.samples_ms.size() >= 3);
    // The rounds are disjoint intervals within the call, however fast the machine is.
    CHECK(times.min_ms > 0);
    CHECK(times.max_ms + static_cast<double>(times.samples_ms.size() - 1) * times.min_ms <= elapsed.count());
  }
  CHECK_THROWS_WITH(time_case(model, BenchCase("decode:9:64"), {}, {.kv_memory = 100'000}),
                    ContainsSubstring("does not fit"));
}

}  // namespace
}  // namespace rankwise::testing
