// Page selection for sparse attention.

#include "kernels/cuda/attention/latent_page.cuh"

namespace rankwise::cuda {
namespace {

constexpr int kSparseWarps = 8;
constexpr int kSparseThreads = kSparseWarps * kWarpSize;
constexpr int kLanesPerPage = 8;  // The lanes that score a page.

/// Returns the elementwise minimum of a page's keys. The maximum follows it.
template <class T>
__device__ T* get_key_bounds(const AttentionParams& op, void* bounds, const SequenceRows& sequence, int page,
                             int kv_head) {
  const Heads& heads = op.cache.heads;
  const Index physical_page = op.batch.pages[sequence.page_table_offset + page];
  return static_cast<T*>(bounds) + (physical_page * heads.kv_count + kv_head) * 2 * heads.get_key_bound_size();
}

/// One block computes the bounds of one KV head in the page that its row completes, if any.
template <class T>
__global__ void __launch_bounds__(kSparseThreads)
    key_bounds_kernel(const __grid_constant__ LatentAttentionParams op, void* bounds) {
  std::byte* const shared = get_dynamic_shared_memory();
  chain_grid_dependency();
  const SequenceRows sequence = op.batch.get_sequence(blockIdx.x);
  const int position = sequence.get_position(blockIdx.x);
  if (sequence.length == 0 || position % kPageTokens != kPageTokens - 1) return;
  const int page = position / kPageTokens;
  const auto kv_head = static_cast<int>(blockIdx.y);
  const int size = op.cache.heads.key_size;

  const auto write_bounds = [&](const auto& get_key) {
    const auto padded = static_cast<int>(op.cache.heads.get_key_bound_size());
    T* const target = get_key_bounds<T>(op, bounds, sequence, page, kv_head);
    for (auto column = static_cast<int>(threadIdx.x); column < padded; column += kSparseThreads) {
      float minimum = column < size ? INFINITY : 0;
      float maximum = column < size ? -INFINITY : 0;
#pragma unroll 16
      for (int token = 0; token < (column < size ? kPageTokens : 0); ++token) {
        const auto value = static_cast<float>(get_key(token, column));
        minimum = min(minimum, value);
        maximum = max(maximum, value);
      }
      target[column] = static_cast<T>(minimum);
      target[padded + column] = static_cast<T>(maximum);
    }
  };
  const LatentPage<T> latent{op, sequence, page, kPageTokens};
  if (op.has_up_projection()) {
    auto* const tile = reinterpret_cast<float*>(shared);
    latent.project_keys(kv_head, tile);
    write_bounds([&](int token, int column) { return tile[token * op.get_tile_stride() + column]; });
  } else if (op.has_latents()) {
    write_bounds([&, keys = latent.get_latents()](int token, int column) { return keys[token * size + column]; });
  } else {
    const T* const keys = get_page_keys<T>(op.cache, op.batch.pages[sequence.page_table_offset + page], kv_head);
    write_bounds([&](int token, int column) { return keys[get_page_offset<T>(token, column, size)]; });
  }
}

/// Returns an upper bound on a query head's scores in a page, or zero without `bounds`. A warp's lane groups call this
/// together.
template <class T>
__device__ float compute_score_bound(const T* query, const T* bounds, const Heads& heads) {
  float bound = 0;
#pragma unroll 8
  for (int column = get_lane_index() % kLanesPerPage * 2; column < (bounds != nullptr ? heads.key_size : 0);
       column += 2 * kLanesPerPage) {
    const Floats<2> q = load<2>(query + column);
    const Floats<2> minimum = load<2>(bounds + column);
    const Floats<2> maximum = load<2>(bounds + heads.get_key_bound_size() + column);
#pragma unroll
    for (int i = 0; i < 2; ++i) bound += max(q.values[i] * minimum.values[i], q.values[i] * maximum.values[i]);
  }
  return reduce_lanes<kLanesPerPage>(bound, Sum{});
}

/// The grid is [rows, all KV heads, groups of pages].
template <class T>
__global__ void __launch_bounds__(kSparseThreads)
    page_scores_kernel(const __grid_constant__ AttentionParams attention, void* key_bounds, PageScores scores) {
  chain_grid_dependency();

  const Heads& heads = attention.cache.heads;
  const auto kv_head = static_cast<int>(blockIdx.y - scores.local_heads.begin);
  const auto page = static_cast<int>((blockIdx.z * kSparseThreads + threadIdx.x) / kLanesPerPage);
  const SequenceRows sequence = attention.batch.get_sequence(blockIdx.x);
  const Range visible_pages = attention.mask.get_visible_pages(sequence.get_position(blockIdx.x));
  PackedArgmax best = 0;
  if (scores.local_heads.contains(blockIdx.y) && sequence.length > 0) {
    const bool is_forced =
        visible_pages.contains(page) && is_always_selected(page, visible_pages, attention.selected_pages.budget);
    const bool is_scored = visible_pages.contains(page) && !is_forced;
    const T* const bounds = is_scored ? get_key_bounds<T>(attention, key_bounds, sequence, page, kv_head) : nullptr;
    const Range group = heads.get_query_heads(kv_head);
    for (Index head = group.begin; head < group.end; ++head) {
      float bound =
          compute_score_bound(attention.queries.get_row<T>(blockIdx.x) + head * heads.key_size, bounds, heads);
      bound += attention.mask.get_bias(head, (page + 1) * kPageTokens - 1);
      if (is_scored) best = std::max(best, pack_argmax(bound, page));
    }
    if (is_forced) best = pack_argmax(INFINITY, page);
  }
  if (page < scores.page_count && threadIdx.x % kLanesPerPage == 0) scores.get_row(blockIdx.x, kv_head)[page] = best;
}

/// One warp processes one row and KV head. Scores are distinct, so some threshold selects exactly `budget` pages; it is
/// found one bit at a time.
__global__ void __launch_bounds__(kWarpSize) top_pages_kernel(SelectPagesOp op) {
  chain_grid_dependency();
  const PackedArgmax* const scores = op.scores.get_row(blockIdx.x, blockIdx.y);
  const auto page_count = static_cast<int>(op.scores.page_count);
  const int budget = op.selected_pages.budget;
  const auto count_from = [&](PackedArgmax threshold) {
    int count = 0;
#pragma unroll 8
    for (int page = get_lane_index(); page < page_count; page += kWarpSize) count += scores[page] >= threshold ? 1 : 0;
    return reduce_lanes(count, Sum{});
  };
  PackedArgmax threshold = 0;
  int passing_count = count_from(1);
  for (PackedArgmax bit = PackedArgmax{1} << 63; bit != 0 && passing_count > budget; bit /= 2) {
    const int count = count_from(threshold | bit);
    if (count < budget) continue;
    threshold |= bit;
    passing_count = count;
  }

  std::int32_t* const selected = op.selected_pages.pages + (Index{blockIdx.x} * gridDim.y + blockIdx.y) * budget;
  int written_count = 0;
  for (int first = 0; first < page_count; first += kWarpSize) {
    const int page = first + get_lane_index();
    const bool passes = page < page_count && scores[page] != 0 && scores[page] >= threshold;
    const unsigned lanes = __ballot_sync(kAllLanes, passes);
    if (passes) selected[written_count + __popc(lanes & ((1U << get_lane_index()) - 1))] = page;
    written_count += __popc(lanes);
  }
  for (int i = written_count + get_lane_index(); i < budget; i += kWarpSize) selected[i] = -1;
}

}  // namespace

void score_pages(CudaStream& stream, const ScorePagesOp& op) {
  const LatentAttentionParams attention(op.attention, true);
  const PageScores& scores = op.scores;
  dispatch_type(attention.queries.type, [&]<class T>(T) {
    if (!scores.local_heads.empty()) {
      launch(
          stream, key_bounds_kernel<T>,
          {dim3(scores.row_count, scores.local_heads.size()), kSparseThreads, std::max(1, attention.get_tile_bytes())},
          attention, op.key_bounds);
    }
    launch(stream, page_scores_kernel<T>,
           {dim3(scores.row_count, scores.kv_head_count, ceil_div(scores.page_count, kSparseThreads / kLanesPerPage)),
            kSparseThreads},
           attention, op.key_bounds, scores);
  });
}

void select_pages(CudaStream& stream, const SelectPagesOp& op) {
  launch(stream, top_pages_kernel, {dim3(op.scores.row_count, op.scores.local_heads.size()), kWarpSize}, op);
}

}  // namespace rankwise::cuda
