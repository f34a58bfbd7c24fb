#include "perf/measure/statistics.hpp"

#include <sched.h>

#include <catch2/catch_approx.hpp>
#include <catch2/catch_test_macros.hpp>
#include <cmath>
#include <filesystem>
#include <random>
#include <thread>

#include "perf/measure/cpu_wait_timer.hpp"
#include "perf/measure/repeats.hpp"

namespace rankwise::testing {
namespace {

TEST_CASE("an interval matches the textbook formula") {
  // Both samples have variance 1, so the standard error is sqrt(2 / 3), with 4 degrees of freedom.
  const std::vector<double> first{9, 10, 11};
  const std::vector<double> second{1, 2, 3};
  const Interval difference = estimate_mean_difference(first, second).value();
  CHECK(difference.low == Catch::Approx(8 - 2.776 * std::sqrt(2.0 / 3)));
  CHECK(difference.high == Catch::Approx(8 + 2.776 * std::sqrt(2.0 / 3)));
  // The logarithms to base 2 are 0, 1 and 2.
  CHECK(estimate_geometric_mean(std::vector<double>{1, 2, 4})->high ==
        Catch::Approx(std::exp2(1 + 4.303 / std::sqrt(3))));
  CHECK_FALSE(estimate_ratio(first, std::vector<double>{1}));
}

TEST_CASE("the interval of a ratio covers the true ratio in about 95% of random experiments") {
  constexpr int kExperimentCount = 3000;
  std::mt19937 random(21);
  for (const int repeat_count : {3, 5, 30}) {
    int covered_count = 0;
    for (int experiment = 0; experiment < kExperimentCount; ++experiment) {
      std::vector<double> slow(repeat_count);
      std::vector<double> fast(repeat_count);
      for (double& ms : slow) ms = 30 * std::lognormal_distribution(0.0, 0.05)(random);
      for (double& ms : fast) ms = 10 * std::lognormal_distribution(0.0, 0.1)(random);
      covered_count += estimate_ratio(slow, fast)->contains(3) ? 1 : 0;
    }
    CAPTURE(repeat_count);
    CHECK(covered_count >= 0.94 * kExperimentCount);
    CHECK(covered_count <= 0.985 * kExperimentCount);
  }
}

TEST_CASE("disturbed runs are discarded once there are enough others, and otherwise cause a warning") {
  const TimedRun clean{.ms = 10, .p10_ms = 9, .p90_ms = 11, .roofline_ms = 8, .cpu_wait_fraction = 0.01};
  const TimedRun contended{.ms = 30, .cpu_wait_fraction = 0.4};
  const TimedRun unsteady{.ms = 10, .p10_ms = 9, .p90_ms = 20};
  const TimedRun too_fast{.ms = 10, .roofline_ms = 11};

  const Repeats recovered = summarize_repeats({contended, clean, unsteady, too_fast, clean}, 2, false);
  CHECK(recovered.warning == TimingWarning::none);
  CHECK(recovered.list_ms() == std::vector<double>{10, 10});
  CHECK(recovered.find_median_run() == 1);

  CHECK(summarize_repeats({contended, clean}, 2, false).warning == TimingWarning::cpu_contention);
  CHECK(summarize_repeats({contended, unsteady, clean}, 2, false).warning == TimingWarning::unsteady_steps);
  CHECK(summarize_repeats({too_fast}, 1, false).warning == TimingWarning::above_roofline);
  CHECK(summarize_repeats({{.ms = 35}, {.ms = 308}, {.ms = 60}}, 3, false).warning ==
        TimingWarning::inconsistent_repeats);
  CHECK(summarize_repeats({contended}, 1, true).warning == TimingWarning::none);
}

TEST_CASE("a thread that competes for its core is reported as waiting") {
  std::optional<double> wait_fraction;
  std::jthread([&] {
    cpu_set_t cores{};
    CPU_SET(sched_getcpu(), &cores);
    sched_setaffinity(0, sizeof(cores), &cores);
    // The competitor inherits the affinity, so at any time at least one of the two threads waits.
    const std::jthread competitor([](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
      }
    });
    const CpuWaitTimer timer;
    const TimePoint deadline = TimePoint::clock::now() + std::chrono::milliseconds(200);
    while (TimePoint::clock::now() < deadline) {
    }
    wait_fraction = timer.get_wait_fraction();
  }).join();
  CHECK(wait_fraction.has_value() == std::filesystem::exists("/proc/self/schedstat"));
  if (wait_fraction) CHECK(*wait_fraction > 0.1);
}

}  // namespace
}  // namespace rankwise::testing
