// Attention without tensor cores, for f32 and for unusual head sizes, in the order of split_kv.cuh. A block computes
// one head of one row.

#include "core/error.hpp"
#include "kernels/cuda/attention/split_kv.cuh"

namespace rankwise::cuda {
namespace {

constexpr int kLanesPerKey = 4;
constexpr int kReferenceThreads = kLanesPerKey * kPageTokens;
constexpr int kColumnsPerThread = 2;

/// An online softmax, and this thread's columns of its weighted values.
struct OnlineSoftmax {
  SoftmaxState state;
  float sums[kColumnsPerThread] = {};
};

template <class T, class Stored>
__device__ void attend_to_page(const AttentionParams& op, const QueryTile& tile, int page, OnlineSoftmax& softmax) {
  __shared__ float weights[kPageTokens];
  __shared__ float slots[2][kReferenceThreads / kWarpSize];
  const Heads& heads = op.cache.heads;
  const auto thread = static_cast<int>(threadIdx.x);
  const int physical_page = op.batch.pages[tile.sequence.page_table_offset + page];
  const Range visible_keys = tile.get_visible_keys(op, 0, page).intersect({0, kPageTokens});

  const int key = thread / kLanesPerKey;
  const T* const query = tile.get_address<T>(op.queries, 0, heads.key_size);
  const Stored* const keys = get_page_keys<Stored>(op.cache, physical_page, tile.kv_head);
  float score = 0;
  for (int column = thread % kLanesPerKey * 2; column < heads.key_size; column += kLanesPerKey * 2) {
    const Floats<2> q = load<2>(query + column);
    const Floats<2> k = load<2>(keys + get_page_offset<Stored>(key, column, heads.key_size));
    score += q.values[0] * k.values[0] + q.values[1] * k.values[1];
  }
  score = reduce_lanes<kLanesPerKey>(score, Sum{}) * op.cache.format.key_scale +
          op.mask.get_bias(tile.first_head, page * kPageTokens + key);
  const bool has_key = thread % kLanesPerKey == 0;
  score = has_key && visible_keys.contains(key) ? score * (op.scale * std::numbers::log2e_v<float>) : -INFINITY;

  const float max_score = max(softmax.state.max_score, reduce_threads(score, Max{}, slots[0], kReferenceThreads));
  const float rescale = exp2_approx(softmax.state.max_score - max_score);
  const float weight = exp2_approx(score - max_score);
  if (has_key) weights[key] = weight;
  softmax.state = {max_score,
                   softmax.state.exp_sum * rescale + reduce_threads(weight, Sum{}, slots[1], kReferenceThreads)};

  const Stored* const values = get_page_values<Stored>(op.cache, physical_page, tile.kv_head);
#pragma unroll
  for (int i = 0; i < kColumnsPerThread; ++i) {
    const int column = i * kReferenceThreads + thread;
    if (column >= heads.value_size) break;
    float sum = 0;
#pragma unroll 8
    for (auto index = static_cast<int>(visible_keys.begin); index < visible_keys.end; ++index) {
      sum += weights[index] * static_cast<float>(values[get_page_offset<Stored>(index, column, heads.value_size)]);
    }
    softmax.sums[i] = softmax.sums[i] * rescale + sum * op.cache.format.value_scale;
  }
}

template <class T>
__device__ void write_result(const AttentionParams& op, const SplitKvTiling& tiling, const QueryTile& tile,
                             const OnlineSoftmax& total) {
  const int value_size = op.cache.heads.value_size;
  float* const result = op.has_parts() ? tile.get_result(tiling, 0) : nullptr;
  if (result != nullptr && threadIdx.x == 0) store(result, Floats<2>{{total.state.max_score, total.state.exp_sum}});
#pragma unroll
  for (int i = 0; i < kColumnsPerThread; ++i) {
    const int column = i * kReferenceThreads + static_cast<int>(threadIdx.x);
    if (column >= value_size) break;
    if (result != nullptr) {
      result[AttentionParts::kHeaderSize + column] = total.sums[i];
    } else {
      tile.get_address<T>(op.output, 0, value_size)[column] = static_cast<T>(total.sums[i] / total.state.exp_sum);
    }
  }
}

template <class T, class Stored>
__global__ void __launch_bounds__(kReferenceThreads)
    reference_attention_kernel(const __grid_constant__ AttentionParams op,
                               const __grid_constant__ SplitKvTiling tiling) {
  chain_grid_dependency();
  for_each_sequence(op, tiling, [&](const QueryTile& tile) {
    OnlineSoftmax total{tile.get_initial_softmax(op, tiling, 0)};
    for (PageIterator pages(op, tile, tiling.split_count); !pages.is_done();) {
      OnlineSoftmax part;
      for (const int split = pages.get_split(); pages.get_split() == split; pages.advance()) {
        attend_to_page<T, Stored>(op, tile, pages.get_page(), part);
      }
      const auto add = total.state.merge(part.state);
#pragma unroll
      for (int i = 0; i < kColumnsPerThread; ++i) total.sums[i] = add(total.sums[i], part.sums[i]);
    }
    write_result<T>(op, tiling, tile, total);
  });
}

}  // namespace

void launch_reference_attention(CudaStream& stream, const AttentionParams& op) {
  const Heads& heads = op.cache.heads;
  require(heads.value_size <= kReferenceThreads * kColumnsPerThread,
          "value_size={} exceeds the CUDA backend's limit of {}", heads.value_size,
          kReferenceThreads * kColumnsPerThread);
  const SplitKvTiling tiling =
      write_directly(op, {.rows = {0, op.queries.row_count}, .split_count = op.is_exact ? kPageClassCount : 1});
  dispatch_cache_types(op.queries.type, op.cache.format, [&]<class T, class Stored>(T, Stored) {
    launch(stream, reference_attention_kernel<T, Stored>, {get_attention_grid(heads, tiling), kReferenceThreads}, op,
           tiling);
  });
}

}  // namespace rankwise::cuda
