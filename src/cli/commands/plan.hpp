#pragma once

#include <optional>
#include <string>
#include <vector>

#include "perf/model/attention_recommendation.hpp"
#include "perf/model/capacity.hpp"

namespace rankwise {

/// The result of `plan`.
struct Plan {
  const ModelSpec& spec;
  Scenario scenario;
  std::vector<Prediction> predictions;     ///< Empty if only the rank layout was requested.
  SizeRecommendation size_recommendation;  ///< Points into `predictions`; empty without hardware.
  std::optional<DeploymentTarget> target;  ///< From --gpu-count and --max-latency.
  std::vector<Deployment> deployments;     ///< One for each size that can be predicted, if there is a `target`.
  int tp_size = 1;                         ///< The size of the rank layout and the attention recommendation.
  std::optional<AttentionRecommendation> attention_recommendation;
  std::optional<Prediction> sequence_split;  ///< At `tp_size`, if that size replicates KV heads that could be split.

  Shard get_shard(int rank = 0) const { return {rank, tp_size, scenario.tensor_split}; }
};

std::string format_plan(const Plan& plan);
std::string serialize_plan(const Plan& plan);

/// These two require a `target`.
std::string format_deployments(const Plan& plan);
Json serialize_deployments(const Plan& plan);

/// Prefixes a tilde, which distinguishes a prediction from a measurement.
std::string format_predicted(double value, int decimal_count);
/// Returns the KV capacity of replicas that each have `page_count` pages, in tokens or in recurrent sequences.
std::string format_kv_capacity(const KvCacheGroups& groups, Index page_count, int replica_count = 1);

/// Returns a table of each rank's heads and memory, and a map of the heads. `group` is the shard of rank 0.
std::string format_rank_layout(const ModelSpec& spec, Shard group, DType type);
/// Returns the names of the heads that ranks divide, and of those that a group shares.
std::pair<std::string, std::string> get_head_names(const AttentionSpec& attention);
/// Returns the number of query heads that head gates remove, over all layers.
Index count_dropped_heads(const ModelSpec& spec);

}  // namespace rankwise
