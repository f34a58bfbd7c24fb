#pragma once

// Chooses a tensor-parallel size, and a number of replicas, from predictions.

#include <optional>
#include <span>
#include <vector>

#include "perf/model/prediction.hpp"

namespace rankwise {

/// Predicted times, throughputs and capacities within this factor of each other count as equal.
inline constexpr double kTieFactor = 1.1;

struct SizeRecommendation {
  const Prediction* recommended = nullptr;  ///< Null if no size fits every case.
  /// The smallest size that is as fast, if it lost because it has less KV capacity per rank.
  const Prediction* smaller_alternative = nullptr;
};

/// Among the sizes that fit every case and tie for the lowest time on the first case, recommends the smallest that
/// also ties for the highest KV capacity per rank. Without times, recommends the smallest that fits. `predictions`
/// must ascend in tp_size.
SizeRecommendation recommend_tp_size(std::span<const Prediction> predictions);

/// The constraint that keeps a replica's batch from being larger.
enum class BatchLimit : std::uint8_t { latency, kv_capacity, step_size };

/// Identical replicas of one tp_size, each decoding the largest batch that meets the constraints.
struct Deployment {
  int tp_size = 1;
  int replica_count = 0;
  Index batch_size = 0;  ///< Of each replica; 0 if even one sequence violates `limit`.
  BatchLimit limit = BatchLimit::step_size;
  std::optional<double> step_seconds;  ///< At `batch_size`, or at batch 1 if that is 0. Unset if nothing fits.
  double tokens_per_second = 0;        ///< Of all replicas.
  Index total_page_count = 0;          ///< The KV capacity of all replicas.
  KvCacheGroups cache_groups;
};

struct DeploymentTarget {
  int device_count = 1;
  std::optional<double> max_step_seconds;
};

/// Predicts decoding at the context length of the first case of `scenario`, whose hardware must have all-reduce times
/// for `tp_size`.
Deployment predict_deployment(const ModelSpec& spec, int tp_size, Scenario scenario, const DeploymentTarget& target);

/// Among the deployments that tie for the highest throughput, returns the one with the most KV capacity. Returns null
/// if none can decode a sequence within the target.
const Deployment* recommend_deployment(std::span<const Deployment> deployments);

}  // namespace rankwise
