#pragma once

// A split-KV order for attention that depends only on positions. Of n splits, split s has the pages s, s + n, s + 2n
// and so on. Each split has its own online softmax, and the splits are merged in order. A page that a query does not
// read changes no bit, so a block may compute all splits for many queries, or one split for a few.

#include <functional>

#include "kernels/cuda/attention/flash.cuh"

namespace rankwise::cuda {

/// The state of an online softmax, without its outputs.
struct SoftmaxState {
  float max_score = kMinScore;  ///< In base-2 units.
  float exp_sum = 0;

  /// Merges a state whose `exp_sum` is not zero. Returns the function that adds one of that state's outputs to a total.
  __device__ auto merge(SoftmaxState part) {
    const float new_max = max(max_score, part.max_score);
    const auto add = [own_scale = exp2_approx(max_score - new_max), part_scale = exp2_approx(part.max_score - new_max)](
                         float total, float sum) { return fmaf(sum, part_scale, total * own_scale); };
    *this = {new_max, add(exp_sum, part.exp_sum)};
    return add;
  }
};

/// Returns the state before the first split, which holds the sink of `head` if there are `sinks`.
__device__ inline SoftmaxState make_initial_softmax(const float* sinks, Index head) {
  return sinks == nullptr ? SoftmaxState{} : SoftmaxState{get_sink_score(sinks, head), 1};
}

/// The grid is [row tiles, KV heads * query head tiles, 1 or `split_count`].
struct SplitKvTiling {
  Range rows;
  int tokens_per_block = 1;
  int heads_per_block = 1;
  int split_count = 1;
  /// If there are parts, a block computes one split and writes one part. Otherwise it writes the output.
  AttentionParts parts;
  Index first_part_row = 0;
  bool splits_are_classes = false;  ///< Only the splits that the cache's partition owns have a part.
};

/// Returns a tiling with at most `queries` queries per block.
inline SplitKvTiling make_tiling(const Heads& heads, Range rows, int queries, int split_count) {
  const int heads_per_block = std::min(heads.get_max_group_size(), queries);
  return {rows, queries / heads_per_block, heads_per_block, split_count};
}

inline dim3 get_attention_grid(const Heads& heads, const SplitKvTiling& tiling) {
  const dim3 blocks(ceil_div(tiling.rows.size(), tiling.tokens_per_block),
                    heads.kv_count * ceil_div(heads.get_max_group_size(), tiling.heads_per_block),
                    tiling.parts.data != nullptr ? tiling.split_count : 1);
  return blocks;
}

/// Returns true if the chunks of `op`, which `tiling` covers, are worth a block for each split and a merge.
inline bool should_split_chunks(const DeviceProperties& device, const AttentionParams& op,
                                const SplitKvTiling& tiling) {
  const dim3 blocks = get_attention_grid(op.cache.heads, tiling);
  return op.has_short_chunks() && 2 * static_cast<int>(blocks.x * blocks.y) <= device.sm_count;
}

/// Returns `tiling` for blocks that write the output or the parts of `op` themselves.
inline SplitKvTiling write_directly(const AttentionParams& op, SplitKvTiling tiling) {
  tiling.parts = op.parts;
  tiling.splits_are_classes = op.has_parts() && op.is_exact;
  return tiling;
}

/// Calls `launch_tiles` to write partial results, for as many rows at a time as fit in a bounded workspace, and merges
/// them.
void launch_splits_and_merge(CudaStream& stream, const AttentionParams& op, SplitKvTiling tiling,
                             const std::function<void(const SplitKvTiling&)>& launch_tiles);

/// A block's queries in one sequence. They are numbered token by token, and within a token, head by head.
struct QueryTile {
  SequenceRows sequence;
  int first_row;
  int row_count;
  int kv_head;
  int first_head;
  int head_count;
  int part_index;

  __device__ int get_query_count() const { return row_count * head_count; }
  __device__ int get_row(int query) const { return first_row + query / head_count; }
  __device__ int get_head(int query) const { return first_head + query % head_count; }
  __device__ int get_last_position() const { return sequence.get_position(first_row + row_count - 1); }

  /// Returns the address of a query's head in `matrix`.
  template <class T>
  __device__ T* get_address(const Matrix& matrix, int query, int head_size) const {
    return matrix.get_row<T>(get_row(query)) + get_head(query) * head_size;
  }

  /// Returns the address of a query's result in `tiling.parts`.
  __device__ float* get_result(const SplitKvTiling& tiling, int query) const {
    return tiling.parts.get_result(part_index, get_head(query), get_row(query) - tiling.first_part_row);
  }

  /// Returns a query's state before any key. A block that writes a part leaves the sink to the merge.
  __device__ SoftmaxState get_initial_softmax(const AttentionParams& op, const SplitKvTiling& tiling, int query) const {
    return make_initial_softmax(tiling.parts.data == nullptr ? op.mask.sinks : nullptr, get_head(query));
  }

  __device__ bool reads_page(const AttentionParams& op, int row, int page) const {
    const int position = sequence.get_position(row);
    if (!op.mask.get_visible_pages(position).contains(page)) return false;
    if (!op.is_sparse_at(position)) return true;
    const std::int32_t* found = get_selected_pages(op, row, kv_head);
    for (int remaining_count = op.selected_pages.budget; remaining_count > 1; remaining_count -= remaining_count / 2) {
      if (found[remaining_count / 2] <= page) found += remaining_count / 2;
    }
    return *found == page;
  }

  /// Returns the keys that `query` reads, relative to the start of `page`. The range may extend beyond the page.
  __device__ Range get_visible_keys(const AttentionParams& op, int query, int page) const {
    if (query >= get_query_count() || !reads_page(op, get_row(query), page)) return {};
    return op.mask.get_visible_keys(sequence.get_position(get_row(query))).shift_by(-page * kPageTokens);
  }
};

/// Calls `visit` with this block's `QueryTile` in each sequence that overlaps its rows.
template <class Visit>
__device__ void for_each_sequence(const AttentionParams& op, const SplitKvTiling& tiling, const Visit& visit) {
  const int kv_head = static_cast<int>(blockIdx.y) % op.cache.heads.kv_count;
  const Range group = op.cache.heads.get_query_heads(kv_head);
  const auto first_head = static_cast<int>(group.begin + blockIdx.y / op.cache.heads.kv_count * tiling.heads_per_block);
  const int head_count = min(tiling.heads_per_block, static_cast<int>(group.end) - first_head);
  const Range splits = tiling.splits_are_classes ? op.cache.partition.get_classes(kv_head) : Range{0, gridDim.z};
  if (!splits.contains(blockIdx.z)) return;
  const auto part_index = static_cast<int>(blockIdx.z - splits.begin);
  // The last rows have the most visible keys, so they are scheduled first.
  auto row = static_cast<int>(tiling.rows.begin + (gridDim.x - 1 - blockIdx.x) * tiling.tokens_per_block);
  const int end = min(row + tiling.tokens_per_block, static_cast<int>(tiling.rows.end));
  while (head_count > 0 && row < end) {
    const SequenceRows sequence = op.batch.get_sequence(row);
    const int row_count = min(end, sequence.first_row + sequence.row_count) - row;
    if (sequence.length > 0) visit(QueryTile{sequence, row, row_count, kv_head, first_head, head_count, part_index});
    row += row_count;
  }
}

/// Iterates over the pages of this block's splits that any of its queries reads. All threads advance together, and the
/// block has at least one thread per row.
class PageIterator {
 public:
  __device__ PageIterator(const AttentionParams& op, const QueryTile& queries, int split_count)
      : op_(op),
        queries_(queries),
        split_count_(split_count),
        first_(op.mask.get_first_visible_key(queries.sequence.get_position(queries.first_row)) / kPageTokens),
        last_(queries.get_last_position() / kPageTokens) {
    start_split(static_cast<int>(blockIdx.z));
    skip_unread_pages();
  }

  __device__ bool is_done() const { return split_ >= split_count_; }
  __device__ int get_split() const { return split_; }
  /// Returns the index in the sequence's page table.
  __device__ int get_page() const { return page_; }

  __device__ void advance() {
    page_ += split_count_;
    skip_unread_pages();
  }

 private:
  __device__ void start_split(int split) {
    split_ = split;
    page_ = first_ + (split + split_count_ - first_ % split_count_) % split_count_;
  }

  __device__ void skip_unread_pages() {
    for (; !is_done(); start_split(split_ + static_cast<int>(gridDim.z))) {
      for (; page_ <= last_; page_ += split_count_) {
        if (is_read()) return;
      }
    }
  }

  __device__ bool is_read() const {
    if (op_.cache.partition.is_split) {
      return op_.cache.partition.owns_block(op_.batch.pages[queries_.sequence.page_table_offset + page_],
                                            queries_.kv_head);
    }
    if (!op_.is_sparse()) return true;
    const auto row = static_cast<int>(threadIdx.x);
    return __syncthreads_or(row < queries_.row_count && queries_.reads_page(op_, queries_.first_row + row, page_)) != 0;
  }

  const AttentionParams& op_;
  const QueryTile& queries_;
  int split_count_;
  int first_;
  int last_;
  int split_ = 0;
  int page_ = 0;
};

}  // namespace rankwise::cuda
