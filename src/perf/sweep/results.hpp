#pragma once

// The results of a sweep: series, each with tensor-parallel sizes, each with a measurement for every case.

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/json.hpp"
#include "models/model_spec.hpp"
#include "perf/measure/repeats.hpp"
#include "perf/model/bench_case.hpp"
#include "perf/sweep/measurement_kind.hpp"

namespace rankwise::perf {

/// The number of series that a report can tell apart by color.
inline constexpr std::size_t kMaxSeriesCount = 7;

struct RankMemory {
  Index weight_bytes = 0;
  Index kv_bytes = 0;
  Index peak_bytes = 0;
};

/// The result of one case at one tp_size.
struct CaseMeasurement {
  std::string case_name;
  std::string failure;  ///< If it is not empty, the other members are unset.

  Repeats repeats;  ///< Has no runs in a prediction.
  // These describe the median run.
  double ms = 0;
  std::optional<double> p10_ms;  ///< Unset if the time is modeled.
  std::optional<double> p90_ms;
  TimeBreakdown breakdown_ms;
  RankMemory memory;                ///< Of the rank with the highest peak.
  std::optional<double> imbalance;  ///< The maximum of the ranks' busy times, divided by their mean.
  bool shares_device = false;
  Json ranks = Json::array();  ///< The "ranks" array of `bench --json`.

  // `SweepSeries::compute_speedups` sets these.
  double tokens_per_second = 0;
  std::optional<double> first_token_ms;  ///< The time of the prefill case with the same context length.
  int baseline_tp_size = 0;
  double speedup = 0;
  std::optional<Interval> speedup_interval;  ///< Unset for the baseline itself, and without repeats.
  double efficiency = 0;

  bool has_run() const { return failure.empty(); }
};

struct RankHeads {
  Range query;
  Range kv;
};

/// The results of all cases at one tp_size.
struct SizeResult {
  int tp_size = 1;
  MeasurementKind method = MeasurementKind::measured;  ///< `measured`, `projected` or `predicted`.
  std::string command;
  std::string failure;                  ///< If it is not empty, there are no points.
  std::vector<CaseMeasurement> points;  ///< One for each case, in order.
  Json environment = Json::object();    ///< The `kEnvironmentKeys` of `bench --json`.

  std::vector<RankHeads> heads;
  double kv_replication = 1;  ///< The KV bytes of all ranks, divided by those at tp_size 1.

  std::optional<double> max_logit_difference;  ///< From the smallest size that has logits.
  std::string logits_failure;

  /// Returns null unless the case ran.
  const CaseMeasurement* find_point(const std::string& case_name) const;
  MeasurementKind get_kind(const std::string& case_name) const;
};

inline constexpr std::array kEnvironmentKeys{"dtype", "transport", "versions", "bytes_per_second", "flops_per_second"};

/// The results of one model and one set of flags.
struct SweepSeries {
  std::string label;  ///< Distinguishes it from the other series of a report; empty if there are none.
  std::string model;
  std::string date;
  std::string command;
  std::string launcher;
  std::string hostfile_text;
  bool random_weights = false;
  bool is_gpu = false;
  std::string all_reduce_model;  ///< The hardware profile on which modeled times are based.
  /// For each KV head of the first layer, the number of its query heads that no gate drops.
  std::map<Index, int> query_counts_by_kv_head;
  std::vector<BenchCase> cases;
  std::vector<SizeResult> sizes;  ///< In ascending order; a measured size precedes its projection.

  bool has_case(const std::string& case_name) const {
    return std::ranges::contains(cases, case_name, &BenchCase::name);
  }
  /// Returns true if `bench` reported a GPU for any point.
  bool has_gpu_rank() const;
  /// Returns the smallest size at which the case was measured, or otherwise modeled, or null if there is none.
  const SizeResult* find_baseline(const std::string& case_name) const;
  /// Sets the members of each point that derive from its case and from other points.
  void compute_speedups();
  /// Sets `query_counts_by_kv_head`, and the `heads` and `kv_replication` of each size.
  void describe_sharding(const ModelSpec& spec);
};

/// Returns a phrase such as "decode at batch 4 and context 512".
std::string describe_case(const BenchCase& bench_case);

/// Combines the lines of `bench --json` from the runs of one case. `lines` must not be empty.
CaseMeasurement combine_bench_lines(std::span<const Json> lines, int repeat_count);

}  // namespace rankwise::perf
