#pragma once

#include <optional>

#include "layers/attention/attention_spec.hpp"
#include "layers/attention/sequence_split.hpp"
#include "layers/sublayer.hpp"

namespace rankwise {

/// Sparse attention's page selection: the highest-scoring pages for each row and KV head.
class PageSelector {
 public:
  PageSelector(const BuildContext& context, const AttentionSpec& spec);

  /// Sets `op.selected_pages`, and enqueues the work that fills them. A rank without heads may join an all-reduce.
  void select_pages(const ForwardContext& context, PagedAttentionOp& op) const;

 private:
  const Rank* rank_;
  Index page_budget_;
  bool reduces_scores_;  ///< True if a KV head's group spans ranks.
  Index scored_head_count_;
  Range local_scored_heads_;
  BufferId scores_{};
  BufferId selected_pages_{};
};

/// Softmax attention over the layer's paged cache, with its scale, window, ALiBi slopes, sinks and page budget.
class PagedAttention {
 public:
  PagedAttention(const BuildContext& context, const AttentionSpec& spec);

  KvCache get_cache(const ForwardContext& context) const {
    return {context.cache.data, context.cache.page_count, heads_, partition_, kv_format_};
  }

  void forward(const Matrix& queries, const CacheMode& mode, const ForwardContext& context, const Matrix& output) const;

 private:
  Backend* backend_;
  Heads heads_;
  PagePartition partition_;
  KvFormat kv_format_;
  float scale_;
  int window_;
  Buffer slopes_;
  Buffer sinks_;
  std::optional<PageSelector> page_selector_;
  std::optional<SequenceSplit> sequence_split_;
};

}  // namespace rankwise
