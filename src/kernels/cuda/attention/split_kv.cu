#include "kernels/cuda/attention/split_kv.cuh"

namespace rankwise::cuda {
namespace {

constexpr int kMergeThreads = 128;
constexpr Index kMaxPartialBytes = 32 << 20;

/// The rows of `op.parts` are those of the step from `first_row` on. If `merged` has memory, its first part replaces
/// `op.output`. One thread computes one column.
template <class T>
__global__ void __launch_bounds__(kMergeThreads)
    merge_parts_kernel(const __grid_constant__ MergeAttentionOp op, Index first_row, AttentionParts merged) {
  chain_grid_dependency();
  const Index row = first_row + blockIdx.x;
  const unsigned column = blockIdx.y * kMergeThreads + threadIdx.x;
  const auto value_size = static_cast<unsigned>(op.parts.value_size);
  const unsigned head = column / value_size;
  const Index offset = AttentionParts::kHeaderSize + column % value_size;
  if (head >= op.parts.head_count || op.batch.get_sequence(row).length == 0) return;
  SoftmaxState softmax = make_initial_softmax(op.sinks, head);
  float total = 0;
#pragma unroll 16
  for (int part = 0; part < op.parts.part_count; ++part) {
    const float* const result = op.parts.get_result(part, head, blockIdx.x);
    const SoftmaxState part_softmax{result[0], result[1]};
    const float sum = result[offset];
    if (part_softmax.exp_sum != 0) total = softmax.merge(part_softmax)(total, sum);
  }
  if (merged.data == nullptr) {
    op.output.get_row<T>(row)[column] = static_cast<T>(softmax.exp_sum == 0 ? 0 : total / softmax.exp_sum);
    return;
  }
  float* const result = merged.get_result(0, head, row);
  if (column % value_size == 0) store(result, Floats<2>{{softmax.max_score, softmax.exp_sum}});
  result[offset] = total;
}

void launch_merge(CudaStream& stream, const MergeAttentionOp& op, Index first_row, const AttentionParts& merged) {
  const AttentionParts& parts = op.parts;
  const Grid grid{dim3(parts.row_count, ceil_div(parts.head_count * parts.value_size, kMergeThreads)), kMergeThreads};
  dispatch_type(op.output.type,
                [&]<class T>(T) { launch(stream, merge_parts_kernel<T>, grid, op, first_row, merged); });
}

}  // namespace

void launch_splits_and_merge(CudaStream& stream, const AttentionParams& op, SplitKvTiling tiling,
                             const std::function<void(const SplitKvTiling&)>& launch_tiles) {
  const Range all = tiling.rows;
  if (all.empty()) return;
  if (op.has_parts() && op.is_exact) return launch_tiles(write_directly(op, tiling));
  const Heads& heads = op.cache.heads;
  tiling.parts = {nullptr, tiling.split_count, heads.query_count, 1, heads.value_size};
  const Index row_bytes = tiling.parts.get_size() * Index{sizeof(float)};
  const Index rows_per_launch = std::clamp<Index>(kMaxPartialBytes / row_bytes, 1, all.size());
  tiling.parts.data = reinterpret_cast<float*>(stream.get_scratch(rows_per_launch * row_bytes));
  for (Index first = all.begin; first < all.end; first += rows_per_launch) {
    tiling.rows = all.intersect({first, first + rows_per_launch});
    tiling.parts.row_count = tiling.rows.size();
    tiling.first_part_row = first;
    launch_tiles(tiling);
    launch_merge(stream, {tiling.parts, op.batch, op.output, op.mask.sinks}, first, op.parts);
  }
}

void merge_attention(CudaStream& stream, const MergeAttentionOp& op) { launch_merge(stream, op, 0, {}); }

}  // namespace rankwise::cuda
