#include "kernels/cpu/page_selection.hpp"

#include <algorithm>
#include <functional>
#include <limits>

namespace rankwise::cpu {
namespace {

constexpr Index kPagesPerTask = 128;
/// One head's key bounds have too large a stride for the hardware prefetcher.
constexpr Index kPrefetchDistance = 12;
constexpr float kAlwaysSelectedScore = std::numeric_limits<float>::infinity();

}  // namespace

std::byte* PageSelector::get_key_bounds(const ScorePagesOp& op, const HeadPage& page) const {
  const Batch& batch = op.attention.batch;
  const Heads& heads = op.attention.cache.heads;
  const Index physical_page = batch.pages[batch.sequences[page.sequence].page_table_offset + page.page];
  return static_cast<std::byte*>(op.key_bounds) + (physical_page * heads.kv_count + page.kv_head) * 2 *
                                                      heads.get_key_bound_size() * get_element_size(simd_.dtype);
}

void PageSelector::update_key_bounds(const ScorePagesOp& op) {
  const Heads& heads = op.attention.cache.heads;
  completed_pages_.clear();
  for (int index = 0; index < op.attention.batch.sequence_count; ++index) {
    const SequenceRows& sequence = op.attention.batch.sequences[index];
    for (int page = (sequence.length - sequence.row_count) / kPageTokens; page < sequence.length / kPageTokens;
         ++page) {
      for (int kv_head = 0; kv_head < heads.kv_count; ++kv_head) completed_pages_.push_back({index, kv_head, page});
    }
  }
  if (completed_pages_.empty()) return;

  reader_.open(op.attention);
  const Index size = heads.get_key_bound_size();
  const Matrix stored = keys_.get_matrix(pool_.get_thread_count(), size, simd_.dtype);
  const Matrix f32_rows = bounds_.get_matrix(pool_.get_thread_count(), 3 * size);
  pool_.run(std::ssize(completed_pages_), [&](Index task, int thread) {
    const CachedHead cached(reader_.read_page(completed_pages_[task], thread, 0), op.attention.cache, simd_.dtype);
    auto* const minima = f32_rows.get_row<float>(thread);
    float* const maxima = minima + size;
    float* const key = maxima + size;
    std::fill_n(minima, 2 * size, 0.0F);
    for (Index token = 0; token < kPageTokens; ++token) {
      cached.keys.read_row(token, stored.get_row(thread));
      simd_.convert_to_f32(stored.get_row(thread), heads.key_size, key);
      for (Index i = 0; i < heads.key_size; ++i) {
        minima[i] = token == 0 ? key[i] : std::min(minima[i], key[i]);
        maxima[i] = token == 0 ? key[i] : std::max(maxima[i], key[i]);
      }
    }
    simd_.convert_from_f32(minima, 2 * size, 1, simd_.dtype, get_key_bounds(op, completed_pages_[task]));
  });
}

void PageSelector::score_pages(const ScorePagesOp& op, Index row, int kv_head, Range pages) const {
  const PagedAttentionOp& attention = op.attention;
  const SequenceRows& sequence = attention.batch.get_sequence(row);
  if (sequence.length == 0) return;
  const Heads& heads = attention.cache.heads;
  const Range group = heads.get_query_heads(kv_head);
  const Range visible_pages = attention.mask.get_visible_pages(sequence.get_position(row));
  HeadPage page{static_cast<int>(&sequence - attention.batch.sequences), kv_head};
  PackedArgmax* const scores = op.scores.get_row(row, kv_head);
  pages = pages.intersect(visible_pages);
  for (page.page = pages.begin; page.page < pages.end; ++page.page) {
    const auto page_index = static_cast<Token>(page.page);
    if (is_always_selected(page_index, visible_pages, attention.selected_pages->budget)) {
      scores[page_index] = pack_argmax(kAlwaysSelectedScore, page_index);
      continue;
    }
    const std::byte* const bounds = get_key_bounds(op, page);
    const std::byte* const prefetch_address =
        get_key_bounds(op, {page.sequence, kv_head, std::min(page.page + kPrefetchDistance, visible_pages.end - 1)});
    for (Index line = 0; line < 2 * heads.get_key_bound_size() * get_element_size(simd_.dtype); line += kCacheLine) {
      __builtin_prefetch(prefetch_address + line);
    }
    for (Index head = group.begin; head < group.end; ++head) {
      const float* const query = attention.queries.get_row<float>(row) + head * heads.key_size;
      float score_bound = simd_.compute_score_bound({query, static_cast<std::size_t>(heads.key_size)}, bounds,
                                                    heads.get_key_bound_size());
      score_bound += attention.mask.get_bias(head, (page_index + 1) * kPageTokens - 1);
      scores[page_index] = std::max(scores[page_index], pack_argmax(score_bound, page_index));
    }
  }
}

void PageSelector::run(const ScorePagesOp& op) {
  update_key_bounds(op);
  std::fill_n(op.scores.data, op.scores.get_word_count(), 0);
  const Index head_count = op.scores.local_heads.size();
  const Index chunk_count = ceil_div(op.scores.page_count, kPagesPerTask);
  pool_.run(op.scores.row_count * chunk_count * head_count, [&](Index task, int /*thread*/) {
    const Range pages = Range{0, kPagesPerTask}.shift_by(task / head_count % chunk_count * kPagesPerTask);
    score_pages(op, task / head_count / chunk_count, static_cast<int>(task % head_count), pages);
  });
}

void PageSelector::run(const SelectPagesOp& op) {
  const Index head_count = op.scores.local_heads.size();
  const Index width = op.scores.page_count;
  candidates_.resize(pool_.get_thread_count() * width);
  pool_.run(op.scores.row_count * head_count, [&](Index task, int thread) {
    const PackedArgmax* const scores = op.scores.get_row(task / head_count, task % head_count);
    PackedArgmax* const first = &candidates_[thread * width];
    PackedArgmax* const end = std::remove_copy(scores, scores + width, first, 0);
    PackedArgmax* const selected_end = first + std::min<Index>(op.selected_pages.budget, end - first);
    std::nth_element(first, selected_end, end, std::greater());
    const std::span selected(op.selected_pages.pages + task * op.selected_pages.budget, op.selected_pages.budget);
    const auto padding = std::transform(first, selected_end, selected.begin(), unpack_token);
    std::sort(selected.begin(), padding);
    std::fill(padding, selected.end(), -1);
  });
}

}  // namespace rankwise::cpu
