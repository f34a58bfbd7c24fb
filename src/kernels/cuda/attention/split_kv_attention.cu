// Attention in the order of split_kv.cuh, on tensor cores. One kernel serves prefill, with eight warps per block, and
// decode, with one warp per split. A page's values load while its keys are multiplied, and the next keys while the
// values are.

#include "kernels/cuda/attention/split_kv.cuh"

namespace rankwise::cuda {
namespace {

constexpr int kWarpQueries = 16;
constexpr int kSplitKvWarps = 8;

template <class Stored, int kSize>
class SplitKvAttentionBlock {
  using Flash = FlashAttention<Stored, kSize, kPageTokens, 2, false>;
  using T = Flash::T;

 public:
  __device__ SplitKvAttentionBlock(const AttentionParams& op, const SplitKvTiling& tiling, const QueryTile& queries,
                                   std::byte* shared)
      : op_(op),
        tiling_(tiling),
        queries_(queries),
        flash_(op),
        keys_(get_shared_address(shared)),
        values_(keys_ + flash_.get_key_bytes(kPageTokens)) {}

  __device__ void run() {
    PageIterator pages(op_, queries_, tiling_.split_count);
    if (!pages.is_done()) fetch_keys(pages.get_page());
    flash_.load_queries({get_query_row(0), get_query_row(1)});
    flash_.reset();
    merged_[0] = queries_.get_initial_softmax(op_, tiling_, get_query_index(0));
    merged_[1] = queries_.get_initial_softmax(op_, tiling_, get_query_index(1));
    while (!pages.is_done()) {
      const int page = pages.get_page();
      const int split = pages.get_split();
      wait_for_fetch();
      fetch(values_, get_page_values<Stored>(op_.cache, get_physical_page(page), queries_.kv_head),
            flash_.get_value_size());
      compute_probabilities(page);
      pages.advance();
      wait_for_fetch();
      if (!pages.is_done()) fetch_keys(pages.get_page());
      flash_.multiply_values(values_);
      if (pages.get_split() != split) merge();
    }
    write();
  }

 private:
  __device__ int get_query_index(int half) const { return warp_ * kWarpQueries + half * 8 + get_lane_index() / 4; }
  __device__ bool has_query(int half) const { return get_query_index(half) < queries_.get_query_count(); }
  __device__ const T* get_query_row(int half) const {
    return has_query(half) ? queries_.get_address<T>(op_.queries, get_query_index(half), flash_.get_key_size())
                           : nullptr;
  }
  __device__ int get_physical_page(int page) const {
    return op_.batch.pages[queries_.sequence.page_table_offset + page];
  }

  __device__ static void fetch(SharedAddress target, const Stored* source, int size) {
    constexpr unsigned kWidth = 16 / sizeof(Stored);
    for (unsigned offset = kWidth * threadIdx.x; offset < kPageTokens * size; offset += kWidth * blockDim.x) {
      copy_async(target + offset * sizeof(Stored), source + offset);
    }
  }

  __device__ void fetch_keys(int page) const {
    fetch(keys_, get_page_keys<Stored>(op_.cache, get_physical_page(page), queries_.kv_head), flash_.get_key_size());
  }

  /// After this, one buffer is full, and no warp still reads the other.
  __device__ static void wait_for_fetch() {
    wait_for_async_copies();
    __syncthreads();
  }

  __device__ void compute_probabilities(int page) {
    flash_.multiply_keys(keys_);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (op_.mask.has_bias()) {
        flash_.add_alibi_bias(half, op_.mask.slopes[queries_.get_head(get_query_index(half))], page * kPageTokens);
      }
      const Range keys = queries_.get_visible_keys(op_, get_query_index(half), page);
      if (keys.begin > 0 || keys.end < kPageTokens) {
        flash_.mask(half, static_cast<int>(keys.begin), static_cast<int>(keys.end) - 1);
      }
    }
    flash_.update_softmax();
    flash_.prepare_values();
  }

  /// Merges the current split into the totals.
  __device__ void merge() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const SoftmaxState part{flash_.get_max_score(half), flash_.get_exp_sum(half)};
      if (part.exp_sum == 0) continue;
      const auto add = merged_[half].merge(part);
      for_each_total(half, [&](int /*column*/, Floats<2>& total, float a, float b) {
        total = {{add(total.values[0], a), add(total.values[1], b)}};
      });
    }
    flash_.reset();
  }

  __device__ void write() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!has_query(half)) continue;
      const int query = get_query_index(half);
      const SoftmaxState merged = merged_[half];
      if (tiling_.parts.data == nullptr) {
        T* const output = queries_.get_address<T>(op_.output, query, flash_.get_value_size());
        for_each_total(half, [&](int column, const Floats<2>& total, float /*a*/, float /*b*/) {
          flash_.store_output(output + column, {{total.values[0] / merged.exp_sum, total.values[1] / merged.exp_sum}});
        });
        continue;
      }
      float* const part = queries_.get_result(tiling_, query);
      if (get_lane_index() % 4 == 0) store(part, Floats<2>{{merged.max_score, merged.exp_sum}});
      for_each_total(
          half, [&](int column, const Floats<2>& total, float /*a*/, float /*b*/) { store(part + 2 + column, total); });
    }
  }

  /// As `FlashAttention::for_each_output_pair`, with the pair's totals over the merged splits.
  template <class Visit>
  __device__ void for_each_total(int half, const Visit& visit) {
    Floats<2>* total = totals_[half];
    flash_.for_each_output_pair(half, [&](int column, float a, float b) { visit(column, *total++, a, b); });
  }

  const AttentionParams& op_;
  const SplitKvTiling& tiling_;
  const QueryTile& queries_;
  Flash flash_;
  SharedAddress keys_;
  SharedAddress values_;
  int warp_ = get_warp_index();
  SoftmaxState merged_[2];
  Floats<2> totals_[2][kSize / 8] = {};
};

template <class Stored, int kSize>
__global__ void __launch_bounds__(kSplitKvWarps* kWarpSize, 1)
    split_kv_attention_kernel(const __grid_constant__ AttentionParams op,
                              const __grid_constant__ SplitKvTiling tiling) {
  std::byte* const shared = get_dynamic_shared_memory();
  chain_grid_dependency();
  for_each_sequence(op, tiling, [&](const QueryTile& queries) {
    SplitKvAttentionBlock<Stored, kSize>(op, tiling, queries, shared).run();
  });
}

void launch_warps(CudaStream& stream, const AttentionParams& op, const SplitKvTiling& tiling, int warp_count) {
  const Heads& heads = op.cache.heads;
  dispatch_head_size(op, [&]<class Stored, class Size>(Stored, Size) {
    const Grid grid{get_attention_grid(heads, tiling), warp_count * kWarpSize,
                    kPageTokens * (heads.key_size + heads.value_size) * int{sizeof(Stored)}};
    launch(stream, split_kv_attention_kernel<Stored, Size::value>, grid, op, tiling);
  });
}

void launch_prefill_splits(CudaStream& stream, const AttentionParams& op, int split_count) {
  const Range rows = op.get_chunk_rows();
  if (rows.empty()) return;
  const SplitKvTiling tiling = make_tiling(op.cache.heads, rows, kSplitKvWarps * kWarpQueries, split_count);
  launch_warps(stream, op, write_directly(op, tiling), kSplitKvWarps);
}

/// Gives each split of `tiling` its own block, with as many warps as its queries need.
void launch_parallel_splits(CudaStream& stream, const AttentionParams& op, const SplitKvTiling& tiling) {
  const int warp_count = ceil_div(tiling.tokens_per_block * tiling.heads_per_block, kWarpQueries);
  launch_splits_and_merge(stream, op, tiling,
                          [&](const SplitKvTiling& rows) { launch_warps(stream, op, rows, warp_count); });
}

}  // namespace

void launch_exact_attention(CudaStream& stream, const AttentionParams& op) {
  const SplitKvTiling decodes{
      .rows = {0, op.batch.decode_count}, .heads_per_block = kWarpQueries, .split_count = kPageClassCount};
  launch_parallel_splits(stream, op, decodes);
  SplitKvTiling chunks =
      make_tiling(op.cache.heads, op.get_chunk_rows(), kSplitKvWarps * kWarpQueries, kPageClassCount);
  if (!should_split_chunks(stream.get_properties(), op, chunks))
    return launch_prefill_splits(stream, op, kPageClassCount);
  const auto mean_row_count = static_cast<int>(ceil_div(chunks.rows.size(), op.get_chunk_count()));
  chunks.tokens_per_block = std::min(chunks.tokens_per_block, mean_row_count);
  launch_parallel_splits(stream, op, chunks);
}

void launch_sparse_prefill_attention(CudaStream& stream, const AttentionParams& op) {
  launch_prefill_splits(stream, op, 1);
}

}  // namespace rankwise::cuda
