#pragma once

#include <memory>
#include <vector>

#include "engine/limits.hpp"
#include "models/transformer.hpp"
#include "perf/model/bench_case.hpp"
#include "perf/model/cost.hpp"

namespace rankwise {

/// The settings that determine a run's operations, apart from the model and tp_size.
struct RunMode {
  bool is_gpu = false;
  DType dtype = DType::f32;
  bool exact = false;
};

RunMode get_run_mode(const Rank& rank);

/// The shape of one engine step, which determines its cost.
struct DryRunStep {
  std::vector<SequenceRows> sequences;
  Index output_count = 0;
  Index max_sequence_length = 0;  ///< The engine's limit, which sizes the workspace.
};

/// Returns the steps in which the engine runs `bench_case`. Throws if there are more than 4,096.
std::vector<DryRunStep> plan_steps(const BenchCase& bench_case, const RunMode& mode);

/// Runs one rank's forward pass on shapes alone, to list its operations and workspace size.
class DryRun {
 public:
  DryRun(const ModelSpec& spec, Shard shard, const RunMode& mode);
  DryRun(const DryRun&) = delete;  // The layers hold pointers to `rank_`.
  DryRun& operator=(const DryRun&) = delete;
  ~DryRun() = default;

  /// Returns the cost of each operation and collective that `step` enqueues, in order, with greedy sampling.
  std::vector<Cost> compute_step_costs(const DryRunStep& step) const;
  /// Returns the bytes of activation workspace that a step of size `step` needs.
  Index compute_workspace_bytes(StepSize step, Index max_sequence_length) const;

 private:
  Rank rank_;
  KvCacheLayout cache_layout_;
  std::unique_ptr<Transformer> transformer_;
};

/// Returns a lower bound on one rank's bytes and FLOPs for the case: that of a single step, which reads each weight
/// once.
Cost compute_min_cost(const BenchCase& bench_case, const ModelSpec& spec, Shard shard, const RunMode& mode);
/// Returns the roofline time: the larger of the memory time and the compute time, which has a term for each number
/// type.
double compute_roofline_seconds(const Cost& cost, const HardwareLimits& hardware);

/// Returns the message size in bytes of each collective of the case, in order. The sizes are equal on all ranks.
std::vector<Index> list_collective_sizes(const BenchCase& bench_case, const ModelSpec& spec, int tp_size,
                                         const RunMode& mode);

}  // namespace rankwise
