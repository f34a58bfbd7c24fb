// Attention with an arbitrary mask: two batched cuBLAS GEMMs and a softmax. Queries are tiled so that their f32 scores
// fit in a bounded workspace.

#include "kernels/cuda/common/device.cuh"
#include "kernels/cuda/gemm/blas.hpp"

namespace rankwise::cuda {
namespace {

constexpr int kSoftmaxThreads = 256;
constexpr Index kMaxScores = Index{1} << 25;
constexpr Index kMaxTileQueries = 512;

/// The rows of both matrices are indexed by (head, sequence, query in the tile).
struct ScoreTile {
  Matrix scores;
  Matrix weights;
  ScoreMask mask;
  Index sequence_count;
  Range queries;
  Index key_length;
  Index causal_offset;  // Query i attends to keys up to i + causal_offset.
};

template <class T>
__global__ void __launch_bounds__(kSoftmaxThreads) softmax_kernel(const __grid_constant__ ScoreTile tile) {
  __shared__ float slots[2][kSoftmaxThreads / kWarpSize];
  chain_grid_dependency();
  const Index row = blockIdx.x;
  const Index query = tile.queries.begin + row % tile.queries.size();
  const Index plane = row / tile.queries.size();
  const Index mask_row = plane / tile.sequence_count * tile.mask.head_stride +
                         plane % tile.sequence_count * tile.mask.sequence_stride + query * tile.key_length;
  auto* const scores = tile.scores.get_row<float>(row);

  float max_score = -INFINITY;
  for (Index key = threadIdx.x; key < tile.scores.column_count; key += kSoftmaxThreads) {
    const float mask_value = tile.mask.data != nullptr ? tile.mask.data[mask_row + key] : 0;
    scores[key] = key <= query + tile.causal_offset ? scores[key] + mask_value : -INFINITY;
    max_score = max(max_score, scores[key]);
  }
  max_score = reduce_threads(max_score, Max{}, slots[0], kSoftmaxThreads);
  float exp_sum = 0;
  for (Index key = threadIdx.x; key < tile.scores.column_count; key += kSoftmaxThreads) {
    exp_sum += scores[key] = max_score == -INFINITY ? 0 : expf(scores[key] - max_score);
  }
  exp_sum = reduce_threads(exp_sum, Sum{}, slots[1], kSoftmaxThreads);
  for (Index key = threadIdx.x; key < tile.scores.column_count; key += kSoftmaxThreads) {
    tile.weights.get_row<T>(row)[key] = static_cast<T>(exp_sum == 0 ? 0 : scores[key] / exp_sum);
  }
}

}  // namespace

void launch_dense_attention(CudaStream& stream, Blas& blas, const DenseAttentionOp& op) {
  const Heads& heads = op.heads;
  const DType type = op.queries.type;
  const Index query_length = op.queries.row_count / op.sequence_count;
  const Index key_length = op.keys.row_count / op.sequence_count;
  const Index plane_count = heads.query_count * op.sequence_count;
  const Index stride = round_up(std::max<Index>(key_length, 1), kRowAlignment);
  const Index tile_queries =
      std::clamp<Index>(kMaxScores / (plane_count * stride), 1, std::min(kMaxTileQueries, query_length));
  const Index max_score_count = plane_count * tile_queries * stride;
  std::byte* const memory =
      stream.get_scratch(max_score_count * (get_element_size(DType::f32) + get_element_size(type)));

  for (Index first = 0; first < query_length; first += tile_queries) {
    const Range queries{first, std::min(query_length, first + tile_queries)};
    const Index causal_offset = op.causal ? key_length - query_length : key_length;
    const Index key_count = std::min(key_length, std::max<Index>(1, queries.end + causal_offset));
    const Index row_count = plane_count * queries.size();
    const ScoreTile tile{{memory, DType::f32, row_count, key_count, stride},
                         {memory + max_score_count * get_element_size(DType::f32), type, row_count, key_count, stride},
                         op.mask,
                         op.sequence_count,
                         queries,
                         key_length,
                         causal_offset};

    // Each GEMM is batched over the sequences, and reads its head's columns in place.
    const auto slice_head = [](const Matrix& matrix, Range used, Index length, int head, int size) {
      return Batched{matrix.slice_rows(used).slice_columns(Range{0, size}.shift_by(Index{head} * size)), length};
    };
    const auto slice_plane = [&](const Matrix& matrix, int head) {
      return Batched{matrix.slice_rows(Range{0, queries.size()}.shift_by(head * op.sequence_count * queries.size())),
                     queries.size()};
    };
    for (int head = 0; head < heads.query_count; ++head) {
      blas.multiply_batched(slice_head(op.queries, queries, query_length, head, heads.key_size),
                            slice_head(op.keys, {0, key_count}, key_length, heads.get_kv_head(head), heads.key_size),
                            true, op.scale, slice_plane(tile.scores, head), op.sequence_count);
    }
    dispatch_type(type,
                  [&]<class T>(T) { launch(stream, softmax_kernel<T>, {dim3(row_count), kSoftmaxThreads}, tile); });
    for (int head = 0; head < heads.query_count; ++head) {
      blas.multiply_batched(
          slice_plane(tile.weights, head),
          slice_head(op.values, {0, key_count}, key_length, heads.get_kv_head(head), heads.value_size), false, 1,
          slice_head(op.output, queries, query_length, head, heads.value_size), op.sequence_count);
    }
  }
}

}  // namespace rankwise::cuda
