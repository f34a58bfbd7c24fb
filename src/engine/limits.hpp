#pragma once

// The engine's memory and step budgets. The cost model predicts with the same functions.

#include <algorithm>
#include <optional>
#include <utility>

#include "layers/kv_cache_layout.hpp"

namespace rankwise {

/// A number of tokens, and the number of them that need logits.
struct StepSize {
  Index row_count = 0;
  Index output_count = 0;
};

/// Returns the smallest step that saturates the device. The workspace grows with it.
constexpr StepSize get_max_step_size(bool on_gpu) { return on_gpu ? StepSize{4096, 256} : StepSize{512, 64}; }

/// The capacity that remains in a step while sequences are added to it.
class StepBudget {
 public:
  explicit StepBudget(StepSize capacity) : remaining_(capacity) {}

  StepSize get_remaining() const { return remaining_; }
  /// Returns the number of further rows that fit, if each needs logits.
  Index get_remaining_decode_rows() const { return std::min(remaining_.row_count, remaining_.output_count); }
  bool is_exhausted() const { return get_remaining_decode_rows() == 0; }

  /// Allocates as many as possible of a sequence's `row_count` pending rows. Those from index `first_output` on need
  /// logits.
  StepSize allocate_chunk(Index row_count, Index first_output) {
    const Index chunk_row_count = std::min({row_count, remaining_.row_count, first_output + remaining_.output_count});
    const Index chunk_output_count = std::max<Index>(0, chunk_row_count - first_output);
    remaining_ = {remaining_.row_count - chunk_row_count, remaining_.output_count - chunk_output_count};
    return {chunk_row_count, chunk_output_count};
  }

 private:
  StepSize remaining_;
};

inline constexpr double kDefaultMemoryUtilization = 0.9;

/// Returns a rank's KV cache budget in bytes, from the memory that its weights and workspace leave, and --kv-memory.
constexpr Index compute_kv_budget(Index free_bytes, std::optional<Index> kv_memory = std::nullopt,
                                  double memory_utilization = kDefaultMemoryUtilization) {
  const auto max_bytes = static_cast<Index>(memory_utilization * static_cast<double>(free_bytes));
  return std::min(max_bytes, kv_memory.value_or(max_bytes));
}

/// The sizes of an engine's fixed buffers, and a sequence's demand on them.
struct EngineLimits {
  Index context_length = 0;         ///< The maximum number of tokens in a sequence.
  Index max_row_count = 0;          ///< Tokens in a step.
  Index max_output_count = 0;       ///< Rows of a step that get logits.
  Index max_running_sequences = 0;  ///< At most `max_output_count`.
  Index page_count = 0;             ///< In the KV cache, for all groups together.
  KvCacheGroups cache_groups;
  bool enable_prefix_caching = false;  ///< If `cache_groups` support it.
  Index max_sequence_length = 0;       ///< The maximum number of positions that a request fills.
  Index max_draft_length = 0;          ///< Zero disables speculation.
  /// The time that a row adds to a step, relative to a step of one row, until `DraftCostModel` has measured it. With
  /// zero, drafts are as long as possible.
  double row_cost = 0;

  bool shares_pages() const { return enable_prefix_caching && cache_groups.supports_prefix_caching(); }
  Index get_token_capacity() const { return cache_groups.get_token_capacity(page_count); }

  /// Returns the page count that a sequence needs to grow from `cached_length` positions to `length`.
  Index get_peak_page_count(Index length, Index cached_length = 0) const {
    return cache_groups.get_peak_page_count({cached_length, length}, max_row_count) +
           cache_groups.get_reservation_slack();
  }

  /// Returns the maximum size of a step's page tables. An expired page keeps its entry, and a shared page has several.
  Index get_max_table_entry_count() const {
    // A `StateTable` lists its source too, and a length for each state.
    const Index state_word_count =
        cache_groups.find_state_group()
            ? 3 * page_count + max_running_sequences * (2 + cache_groups.get_state_page_count())
            : 0;
    if (!cache_groups.has_window() && !shares_pages()) return page_count + state_word_count;
    return max_running_sequences * cache_groups.size() * ceil_div(context_length, kPageTokens) + state_word_count;
  }
};

/// Returns the limits for `sequence_count` sequences of up to `max_length` positions, if memory is unlimited.
inline EngineLimits make_limits(Index sequence_count, Index max_length, StepSize max_step, KvCacheGroups cache_groups) {
  const Index running_count = std::min(sequence_count, max_step.output_count);
  EngineLimits limits{.context_length = max_length,
                      .max_row_count = std::min(max_step.row_count, running_count * max_length),
                      .max_output_count = running_count,
                      .max_running_sequences = running_count,
                      .cache_groups = std::move(cache_groups),
                      .max_sequence_length = max_length};
  limits.page_count =
      round_up(running_count * limits.get_peak_page_count(max_length), limits.cache_groups.get_page_multiple());
  return limits;
}

}  // namespace rankwise
