#include "layers/attention/paged_attention.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <ranges>

namespace rankwise {
namespace {

/// The first `bit_floor(head_count)` slopes form a geometric series that ends at 1/256. The rest are its half steps.
std::vector<float> compute_alibi_slopes(std::span<const Index> heads, unsigned head_count) {
  const auto power_of_two = static_cast<Index>(std::bit_floor(head_count));
  std::vector<float> slopes;
  for (const Index head : heads) {
    const Index half_steps = head < power_of_two ? 2 * (head + 1) : 2 * (head - power_of_two) + 1;
    slopes.push_back(std::exp2(-4 * static_cast<float>(half_steps) / static_cast<float>(power_of_two)));
  }
  return slopes;
}

/// Returns the number of scores for each row and KV head. The first and the newest page are always selected.
Index get_scored_page_count(const WorkspaceLimits& limits) {
  return std::max<Index>(2, ceil_div(limits.sequence_length, kPageTokens));
}

}  // namespace

PageSelector::PageSelector(const BuildContext& context, const AttentionSpec& spec)
    : rank_(&context.rank),
      page_budget_(spec.page_budget),
      reduces_scores_(spec.heads.replicates_kv_heads(rank_->shard)),
      scored_head_count_(spec.heads.get_kv_range(reduces_scores_ ? Shard{} : rank_->shard).size()),
      local_scored_heads_(reduces_scores_ ? spec.heads.get_kv_range(rank_->shard) : Range{0, scored_head_count_}) {
  const auto reserve = [&](std::string_view name, Index bytes_per_page, Index max_page_count) {
    return context.workspace.reserve_buffer(name, [=](const WorkspaceLimits& limits) {
      return limits.row_count * std::min(max_page_count, get_scored_page_count(limits)) * bytes_per_page;
    });
  };
  scores_ = reserve("attention.page_scores", scored_head_count_ * Index{sizeof(PackedArgmax)},
                    std::numeric_limits<Index>::max());
  selected_pages_ =
      reserve("attention.selected_pages", local_scored_heads_.size() * Index{sizeof(std::int32_t)}, page_budget_);
}

void PageSelector::select_pages(const ForwardContext& context, PagedAttentionOp& op) const {
  const Index page_count = get_scored_page_count(context.workspace.get_limits());
  const PageScores scores{context.workspace.get_array<PackedArgmax>(scores_), context.step.row_count,
                          scored_head_count_, page_count, local_scored_heads_};
  const SelectedPages selected_pages{context.workspace.get_array<std::int32_t>(selected_pages_),
                                     static_cast<int>(std::min(page_budget_, page_count))};
  op.selected_pages = selected_pages;
  rank_->backend->run(ScorePagesOp{op, context.cache.metadata, scores});
  if (reduces_scores_) rank_->communicator->all_reduce(scores.data, scores.get_word_count(), Reduction::max);
  rank_->backend->run(SelectPagesOp{scores, selected_pages});
}

PagedAttention::PagedAttention(const BuildContext& context, const AttentionSpec& spec)
    : backend_(context.rank.backend.get()),
      heads_(spec.heads.get_local_heads(context.rank.shard)),
      partition_(spec.get_page_partition(context.rank.shard)),
      kv_format_(spec.kv_format),
      scale_(spec.scale),
      window_(spec.window),
      sinks_(context.loader.load_vector(spec.sinks)) {
  if (spec.page_budget > 0) page_selector_.emplace(context, spec);
  if (partition_.is_split) sequence_split_.emplace(context, spec.heads);
  if (!spec.alibi) return;
  std::vector<Index> head_ids = spec.heads.get_query_ids(context.rank.shard);
  if (sequence_split_) {
    const auto [begin, end] = sequence_split_->get_gathered_heads();
    head_ids.assign_range(std::views::iota(begin, end));
  }
  slopes_ = backend_->upload<float>(compute_alibi_slopes(head_ids, spec.heads.get_global_heads().query_count));
}

void PagedAttention::forward(const Matrix& queries, const CacheMode& mode, const ForwardContext& context,
                             const Matrix& output) const {
  PagedAttentionOp op{.queries = queries,
                      .cache = get_cache(context),
                      .batch = context.cache.batch,
                      .scale = scale_,
                      .mask = {window_, get_data<float>(slopes_), get_data<float>(sinks_)},
                      .output = output,
                      .mode = mode};
  if (page_selector_) page_selector_->select_pages(context, op);
  if (sequence_split_) return sequence_split_->run(op, context);
  backend_->run(op);
}

}  // namespace rankwise
