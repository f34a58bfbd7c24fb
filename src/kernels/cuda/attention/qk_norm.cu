// QK norms, which run between the QKV GEMM and its epilogue.

#include "kernels/cuda/gemm/epilogue.cuh"

namespace rankwise::cuda {
namespace {

constexpr int kHeadNormWarps = 8;
constexpr int kHeadNormThreads = kHeadNormWarps * kWarpSize;

/// A warp's lanes call this together.
__device__ float add_terms(const float* terms, Range columns) {
  float sum = 0;
  for (Index column = columns.begin + get_lane_index(); column < columns.end; column += kWarpSize) sum += terms[column];
  return reduce_lanes(sum, Sum{});
}

/// One warp computes one term.
template <class T>
__global__ void __launch_bounds__(kHeadNormThreads) mean_squares_kernel(MeanSquaresOp op) {
  chain_grid_dependency();
  const Index term = Index{blockIdx.y} * kHeadNormWarps + get_warp_index();
  if (term >= op.output.column_count) return;
  const bool is_key = term >= op.queries.global_head_count;
  const MeanSquaresOp::Part part = is_key ? op.keys : op.queries;
  const Index head = term - (is_key ? op.queries.global_head_count : 0) - part.first_head;
  const Index first = part.columns.begin + head * op.head_size;
  const float mean = part.columns.contains(first)
                         ? compute_mean_square(op.qkv.get_row<T>(blockIdx.x) + first, static_cast<int>(op.head_size))
                         : 0;
  if (get_lane_index() == 0) {
    op.output.get_row<float>(blockIdx.x)[term] = mean / static_cast<float>(part.global_head_count);
  }
}

/// One warp processes one head of Q, K or V.
template <class T>
__global__ void __launch_bounds__(kHeadNormThreads)
    head_norm_kernel(const __grid_constant__ QkNormOp op, const __grid_constant__ DeviceEpilogue epilogue) {
  chain_grid_dependency();
  const Heads& heads = op.epilogue.cache.heads;
  const auto row = static_cast<int>(blockIdx.x);
  const int head = static_cast<int>(blockIdx.y) * kHeadNormWarps + get_warp_index();
  const int value_head = head - heads.query_count - heads.kv_count;
  if (value_head >= heads.kv_count) return;
  const bool has_weight = value_head < 0;
  const int size = has_weight ? heads.key_size : heads.value_size;
  const int first = has_weight ? head * size : static_cast<int>(heads.get_value_columns().begin) + value_head * size;
  const T* const y = op.qkv.get_row<T>(row);

  const int part = head < heads.query_count ? 0 : 1;
  const bool per_head = op.mean_squares.empty() || !has_weight;
  const Range terms =
      part == 0 ? Range{0, op.get_query_term_count()} : Range{op.get_query_term_count(), op.mean_squares.column_count};
  const float mean =
      per_head ? compute_mean_square(y + first, size) : add_terms(op.mean_squares.get_row<float>(row), terms);
  const float scale = rsqrtf(mean + op.epsilon);
  const float* const weights = op.weight + (per_head ? part * size : first);
#pragma unroll 2
  for (int column = 2 * get_lane_index(); column < size; column += 2 * kWarpSize) {
    Floats<2> pair = load<2>(y + first + column);
    if (has_weight) {
      pair = {{pair.values[0] * scale * weights[column], pair.values[1] * scale * weights[column + 1]}};
    } else if (op.normalizes_values) {
      pair = {{pair.values[0] * scale, pair.values[1] * scale}};
    }
    epilogue.finish<T>(epilogue.prepare<T, 2>(row, first + column), pair);
  }
}

}  // namespace

void compute_mean_squares(CudaStream& stream, const MeanSquaresOp& op) {
  const Grid grid{dim3(op.qkv.row_count, ceil_div(op.output.column_count, kHeadNormWarps)), kHeadNormThreads};
  dispatch_type(op.qkv.type, [&]<class T>(T) { launch(stream, mean_squares_kernel<T>, grid, op); });
}

void apply_qk_norm(CudaStream& stream, const QkNormOp& op) {
  const Heads& heads = op.epilogue.cache.heads;
  const Grid grid{dim3(op.qkv.row_count, ceil_div(heads.query_count + 2 * heads.kv_count, kHeadNormWarps)),
                  kHeadNormThreads};
  const DeviceEpilogue epilogue(op.epilogue, nullptr, op.qkv.column_count);
  dispatch_type(op.qkv.type, [&]<class T>(T) { launch(stream, head_norm_kernel<T>, grid, op, epilogue); });
}

}  // namespace rankwise::cuda
