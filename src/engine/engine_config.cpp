#include "engine/engine_config.hpp"

#include <utility>

#include "core/log.hpp"

namespace rankwise {
namespace {

/// In host memory, the default KV cache of an online engine is the smaller of these two.
constexpr double kHostCacheMemoryFraction = 0.25;
constexpr Index kMaxDefaultHostCacheBytes = Index{4} << 30;

/// Under --exact, a split cache has a partial result for each row, head and page class, so its steps are small.
constexpr Index kExactSplitRowCount = 256;

/// If memory allows, the cache holds this many snapshots of a recurrent state for each running sequence.
constexpr Index kSnapshotsPerSequence = 8;

/// The values from which `DraftCostModel` starts.
constexpr double kInitialCpuRowCost = 0.12;
constexpr double kInitialGpuRowCost = 0.02;

}  // namespace

DevicePolicy get_device_policy(const Backend& backend) {
  return {.max_step = get_max_step_size(backend.is_gpu()),
          .async_scheduling = backend.is_asynchronous(),
          .supports_graphs = backend.is_gpu(),
          .uses_host_memory = !backend.is_gpu(),
          .row_cost = backend.is_gpu() ? kInitialGpuRowCost : kInitialCpuRowCost};
}

EngineLimits make_requested_limits(const EngineConfig& config, const DevicePolicy& policy, KvCacheGroups groups) {
  require(config.get_max_draft_length() == 0 || groups.supports_rollback(),
          "--speculate is not supported with linear attention, because its recurrent state cannot be rolled back; use "
          "--speculate off");
  const bool is_exact_split = groups.class_run_length > 0 && !groups.has_congruent_pages;
  const Index max_row_count =
      config.max_row_count.value_or(is_exact_split ? kExactSplitRowCount : policy.max_step.row_count);
  require(max_row_count > 0, "the maximum number of tokens in a step must be positive, not {}", max_row_count);
  const StepSize max_step{max_row_count, std::min(max_row_count, policy.max_step.output_count)};

  EngineLimits limits =
      make_limits(config.max_running_sequences, config.max_sequence_length, max_step, std::move(groups));
  limits.context_length = config.context_length;
  limits.enable_prefix_caching = config.enable_prefix_caching;
  limits.max_draft_length = config.get_max_draft_length();
  if (limits.shares_pages()) {
    limits.page_count +=
        kSnapshotsPerSequence * limits.max_running_sequences * limits.cache_groups.get_state_page_count();
  }
  limits.row_cost = config.draft_length ? 0 : policy.row_cost;
  const Index output_count =
      config.needs_all_logits ? limits.max_row_count : limits.max_running_sequences * (1 + limits.max_draft_length);
  limits.max_output_count = std::min({output_count, limits.max_row_count, max_step.output_count});
  return limits;
}

Index compute_max_page_count(const Rank& rank, Index page_bytes, const EngineConfig& config, const DevicePolicy& policy,
                             const EngineLimits& requested) {
  if (page_bytes == 0) return requested.page_count;
  const Index free_bytes = rank.backend->get_free_memory() / rank.ranks_per_device;
  std::optional<Index> kv_memory = config.kv_memory;
  if (!kv_memory && config.is_online && policy.uses_host_memory) {
    kv_memory = compute_kv_budget(free_bytes, kMaxDefaultHostCacheBytes, kHostCacheMemoryFraction);
  }
  const Index budget = compute_kv_budget(free_bytes, kv_memory, config.memory_utilization);
  const bool is_capped = budget == kv_memory;
  const Index min_length = config.is_online ? 1 : config.max_sequence_length;
  const Index page_multiple = requested.cache_groups.get_page_multiple();
  const Index required_bytes = round_up(requested.get_peak_page_count(min_length), page_multiple) * page_bytes;
  require(required_bytes <= budget,
          "too little memory: a sequence of {} tokens needs {} of KV cache on a rank, but {} is {}; use fewer tokens, "
          "or {}",
          min_length, format_bytes(required_bytes), is_capped ? "--kv-memory" : "the free memory", format_bytes(budget),
          is_capped ? "raise it" : "more GPUs or hosts");
  return std::min(requested.page_count, budget / page_bytes / page_multiple * page_multiple);
}

}  // namespace rankwise
