#pragma once

// The schedule of decode attention. A unit is one sequence's pages under one KV head, for a tile of its queries. The
// pages of all units are concatenated and divided evenly among the blocks, whatever the mix of lengths.

#include "kernels/cuda/attention/cache_layout.cuh"

namespace rankwise::cuda {

inline constexpr int kDecodeWarps = 4;
inline constexpr int kDecodeThreads = kDecodeWarps * kWarpSize;
inline constexpr int kMaxDecodeSequences = 2 * kDecodeThreads;

enum class DecodeMode : std::uint8_t {
  one_row,    ///< A unit has up to 8 query heads, and each warp attends to its own part of every page.
  sparse,     ///< The same, but a unit iterates over as many pages as were selected, and reads those.
  multi_row,  ///< A unit has up to 64 queries, token by token, and each warp attends to whole pages for 16 of them.
};

constexpr int get_unit_query_count(DecodeMode mode) { return mode == DecodeMode::multi_row ? kMultiRowQueries : 8; }

/// `op.batch` has only the sequences of the launch.
struct DecodeAttentionParams {
  AttentionParams op;
  uint4* workspace;
  int units_per_kv_head;  ///< Of a sequence with one row.
  int stage_count;
};

/// Iterates over the pages of all units in order.
template <DecodeMode kMode>
struct PageCursor {
  static constexpr bool kMultiRow = kMode == DecodeMode::multi_row;

  int index = 0;  // Among the pages of all units.
  int sequence = 0;
  int unit = 0;  // Within the sequence.
  int page = 0;
  int first_page = 0;
  int end_page = 0;
  SequenceRows rows;

  __device__ void enter(const AttentionParams& op) {
    rows = op.batch.sequences[sequence];
    end_page = ceil_div(rows.length, kPageTokens);
    first_page = op.mask.get_first_visible_key(get_first_position()) / kPageTokens;
    if (kMode == DecodeMode::sparse) first_page = max(first_page, end_page - op.selected_pages.budget);
    page = first_page;
  }

  __device__ void advance(const DecodeAttentionParams& params, int end) {
    if (++index == end || ++page < end_page) return;
    page = first_page;
    if (++unit < params.op.cache.heads.kv_count * get_units_per_kv_head(params)) return;
    unit = 0;
    do {
      ++sequence;
      enter(params.op);
    } while (rows.length == 0);
  }

  __device__ int get_row_count() const { return kMultiRow ? rows.row_count : 1; }
  __device__ int get_first_position() const { return rows.length - get_row_count(); }
  __device__ int get_page_count() const { return end_page - first_page; }
  __device__ int get_units_per_kv_head(const DecodeAttentionParams& params) const {
    if (!kMultiRow) return params.units_per_kv_head;
    return ceil_div(rows.row_count * params.op.cache.heads.get_max_group_size(), kMultiRowQueries);
  }
  __device__ int get_kv_head(const DecodeAttentionParams& params) const {
    const int unit_count = get_units_per_kv_head(params);
    return unit_count == 1 ? unit : unit / unit_count;
  }
  /// Returns the index in the sequence's page table.
  __device__ int get_page_index(const DecodeAttentionParams& params) const {
    if constexpr (kMode != DecodeMode::sparse) return page;
    return get_selected_pages(params.op, rows.first_row, get_kv_head(params))[page - first_page];
  }
};

/// The pages of one block.
template <DecodeMode kMode>
struct PageRange {
  /// Shared memory for the constructor.
  struct Shared {
    int pages_before[kMaxDecodeSequences];  ///< Under one KV head.
    int warp_totals[kDecodeWarps];
  };

  PageCursor<kMode> begin;
  int end = 0;
  int pages_per_block = 0;

  /// A block's threads call this together.
  __device__ PageRange(const DecodeAttentionParams& params, Shared& shared) {
    const int kv_count = params.op.cache.heads.kv_count;
    const int total = kv_count * sum_pages(params, shared);
    pages_per_block = ceil_div(total, static_cast<int>(gridDim.x));
    if (kMode == DecodeMode::multi_row && params.op.batch.sequence_count == 1) avoid_short_splits(params.op);
    begin.index = static_cast<int>(blockIdx.x) * pages_per_block;
    end = min(total, begin.index + pages_per_block);
    if (begin.index >= end) return;
    for (int stride = kMaxDecodeSequences / 2; stride > 0; stride /= 2) {
      if (shared.pages_before[begin.sequence + stride] * kv_count <= begin.index) begin.sequence += stride;
    }
    begin.enter(params.op);
    const int within = begin.index - shared.pages_before[begin.sequence] * kv_count;
    begin.unit = within / begin.get_page_count();
    begin.page += within % begin.get_page_count();
  }

 private:
  /// Fills `shared.pages_before` with a prefix sum, of two sequences a thread, and returns the total.
  __device__ static int sum_pages(const DecodeAttentionParams& params, Shared& shared) {
    const auto count_pages = [&](int sequence) {
      if (sequence >= params.op.batch.sequence_count) return 0;
      PageCursor<kMode> cursor{.sequence = sequence};
      cursor.enter(params.op);
      return cursor.get_page_count() * cursor.get_units_per_kv_head(params);
    };
    const int own_warp = get_warp_index();
    const int thread_offset = 2 * static_cast<int>(threadIdx.x);
    const int first = count_pages(thread_offset);
    const int both = first + count_pages(thread_offset + 1);
    int inclusive_sum = both;
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, inclusive_sum, distance);
      if (get_lane_index() >= distance) inclusive_sum += earlier;
    }
    if (get_lane_index() == kWarpSize - 1) shared.warp_totals[own_warp] = inclusive_sum;
    __syncthreads();
    int total = 0;
    for (int warp = 0; warp < kDecodeWarps; ++warp) {
      if (warp == own_warp) inclusive_sum += total;
      total += shared.warp_totals[warp];
    }
    shared.pages_before[thread_offset] = inclusive_sum - both;
    shared.pages_before[thread_offset + 1] = inclusive_sum - both + first;
    __syncthreads();
    return total;
  }

  /// Gives each unit of the only sequence its own block, if merging would take longer than a split saves. The estimate
  /// is that merging 8 queries takes as long as attending to one page.
  __device__ void avoid_short_splits(const AttentionParams& op) {
    begin.enter(op);
    const int query_count = min(kMultiRowQueries, begin.rows.row_count * op.cache.heads.get_max_group_size());
    const int page_count = begin.get_page_count();
    if (page_count <= pages_per_block + query_count / 8) pages_per_block = max(pages_per_block, page_count);
  }
};

}  // namespace rankwise::cuda
