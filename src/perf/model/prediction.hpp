#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "perf/model/dry_run.hpp"
#include "perf/model/hardware_profile.hpp"

namespace rankwise {

/// The workloads, run settings and hardware to predict for.
struct Scenario {
  std::vector<BenchCase> cases;  ///< Recommendations optimize the first.
  RunMode mode;
  std::optional<HardwareProfile> hardware;  ///< Required for time predictions.
  std::optional<Index> kv_memory;           ///< If this and `hardware` are both unset, memory is unbounded.
  TensorSplit tensor_split;
};

struct CasePrediction {
  Index kv_bytes = 0;  ///< Allocated, or required if it does not fit; the maximum over ranks.
  bool fits = true;
  /// The mean over ranks. Unset if the case does not fit, or if the profile has no all-reduce curve for this tp_size.
  std::optional<TimeBreakdown> seconds;
};

/// The predicted memory and time of a scenario at one tp_size. Byte counts are maxima over the ranks.
struct Prediction {
  int tp_size = 1;
  Index weight_bytes = 0;
  Index workspace_bytes = 0;  ///< For a step of the maximum size.
  Index page_bytes = 0;
  std::optional<Index> page_capacity;  ///< The minimum over ranks; 0 if the weights leave no memory.
  std::vector<CasePrediction> cases;
  KvCacheGroups cache_groups;

  bool fits_all_cases() const;
};

/// Ranks whose weight shards and KV pages have equal sizes and therefore equal costs. One dry run represents all of
/// them.
struct RankClass {
  Shard representative;
  int rank_count = 0;
  Index weight_bytes = 0;
  std::unique_ptr<DryRun> dry_run;
};

/// The result does not depend on `scenario.cases`, so that predictions of different cases can share it.
std::vector<RankClass> group_ranks(const ModelSpec& spec, int tp_size, const Scenario& scenario);
Prediction predict_scenario(const ModelSpec& spec, std::span<const RankClass> groups, const Scenario& scenario);
Prediction predict_scenario(const ModelSpec& spec, int tp_size, const Scenario& scenario);

}  // namespace rankwise
