#pragma once

// The conclusions of a sweep, in sentences. Each is stated only if the confidence intervals support it.

#include <span>
#include <string>

#include "perf/sweep/results.hpp"

namespace rankwise::perf {

/// Describes the speed-up and the bottleneck at the largest size that is not oversubscribed, and names the fastest
/// size. Measured and modeled sizes are described separately.
std::string summarize_scaling(const SweepSeries& series, const BenchCase& bench_case);

/// Compares each series with the first, at the largest size at which both have a reliable time. Returns an empty
/// string if there is nothing to compare.
std::string compare_series(std::span<const SweepSeries> all_series, const BenchCase& bench_case);

}  // namespace rankwise::perf
