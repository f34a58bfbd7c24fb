#pragma once

#include <vector>

#include "engine/engine.hpp"
#include "perf/model/bench_case.hpp"
#include "perf/model/cost.hpp"

namespace rankwise {

/// A rank's memory at the end of a case, which is also its peak, since nothing is freed during a case.
struct MemoryUsage {
  Index weight_bytes = 0;
  Index kv_bytes = 0;
  Index peak_bytes = 0;
};

struct BenchTimes {
  double median_ms = 0;
  double min_ms = 0;
  double max_ms = 0;
  double p10_ms = 0;
  double p90_ms = 0;
  std::vector<double> samples_ms;  ///< The time of each round, in order.
  std::vector<MemoryUsage> memory_by_rank;
};

/// Returns the order statistics of `round_ms`, which must not be empty.
BenchTimes summarize_rounds(std::vector<double> round_ms);

/// Times the case through the engine, including sampling. The case overrides the size limits in `config`. Collective;
/// only the root gets the result.
BenchTimes time_case(const LoadedModel& model, const BenchCase& bench_case, const SamplingParams& sampling,
                     EngineConfig config);

/// The mean round of a case with every operation timed, which requires running without CUDA graphs.
struct CaseBreakdown {
  TimeBreakdown mean;                ///< Over ranks. Gaps between operations count as `other`.
  std::vector<double> busy_seconds;  ///< Each rank's time in operations, excluding collectives.
};

/// Collective, with the same parameters as `time_case`. The rank must have been created with `observe_collectives`.
CaseBreakdown measure_breakdown(const LoadedModel& model, const BenchCase& bench_case, const SamplingParams& sampling,
                                EngineConfig config);

}  // namespace rankwise
