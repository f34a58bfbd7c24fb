#pragma once

#include <optional>

#include "engine/limits.hpp"
#include "engine/loaded_model.hpp"
#include "engine/request.hpp"

namespace rankwise {

/// The requests that an engine must support. It allocates no more memory than they require.
struct EngineConfig {
  Index context_length = 0;         ///< The maximum number of tokens in a sequence.
  Index max_running_sequences = 1;  ///< The maximum batch size.
  Index max_sequence_length = 0;    ///< The maximum number of positions that a request fills.
  bool needs_all_logits = false;    ///< Some request needs logits for every prompt token.
  std::optional<Index> kv_memory;   ///< Bytes per rank; by default, `memory_utilization` of the free memory.
  bool use_cuda_graphs = true;      ///< Decode steps are replayed as CUDA graphs.
  /// Full pages outlive their requests, and later requests with the same prefix reuse them.
  bool enable_prefix_caching = false;
  /// Requests are not known in advance. `EngineLimits::context_length` is reduced to what the KV cache can hold.
  /// In host memory, `kv_memory` has a smaller default, because the prefix cache eventually fills all of it.
  bool is_online = false;
  Speculation speculation = Speculation::off;
  std::optional<Index> draft_length;  ///< By default, it adapts to measured acceptance and step times.
  /// The maximum fraction of the free memory that the KV cache takes.
  double memory_utilization = kDefaultMemoryUtilization;
  std::optional<Index> max_row_count;  ///< Tokens in a step; by default, `DevicePolicy::max_step`'s.

  Index get_max_draft_length() const {
    return speculation == Speculation::off ? 0 : draft_length.value_or(kMaxDraftLength);
  }

  /// Returns a configuration for requests of any length, with prefix caching.
  static EngineConfig make_serving_config(Index context_length, Index max_running_sequences,
                                          std::optional<Index> kv_memory) {
    return {.context_length = context_length,
            .max_running_sequences = max_running_sequences,
            .max_sequence_length = context_length,
            .kv_memory = kv_memory,
            .enable_prefix_caching = true,
            .is_online = true};
  }
};

/// How an engine uses its device. No field changes a result.
struct DevicePolicy {
  StepSize max_step;
  bool async_scheduling = false;  ///< The host schedules a step while the device runs the previous one.
  bool supports_graphs = false;   ///< Decode steps are padded to a few sizes, so that their graphs are reused.
  bool uses_host_memory = false;
  double row_cost = 0;  ///< See `EngineLimits::row_cost`.
};

DevicePolicy get_device_policy(const Backend& backend);

/// Returns the limits that `config` asks for. Their `page_count` assumes unlimited memory.
EngineLimits make_requested_limits(const EngineConfig& config, const DevicePolicy& policy, KvCacheGroups groups);

/// Returns how many of `requested.page_count` pages fit in this rank's KV budget. Throws if a request would not fit.
Index compute_max_page_count(const Rank& rank, Index page_bytes, const EngineConfig& config, const DevicePolicy& policy,
                             const EngineLimits& requested);

}  // namespace rankwise
