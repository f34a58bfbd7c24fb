// Exact GEMMs that the pipelined kernels do not take, and per-head GEMMs.

#include "core/error.hpp"
#include "kernels/cuda/gemm/block_gemm.cuh"
#include "kernels/cuda/gemm/gemm.hpp"

namespace rankwise::cuda {
namespace {

template <class T>
__global__ void __launch_bounds__(kSimpleGemmThreads) simple_gemm_kernel(Matrix input, Matrix weight, Matrix output) {
  chain_grid_dependency();
  multiply_tile<T>(input, weight, [&](int row, int column, float sum) { output.get_row<float>(row)[column] = sum; });
}

constexpr Matrix get_head_columns(const Matrix& matrix, int head, int heads) {
  return matrix.slice_columns(partition_evenly(matrix.column_count, head, heads));
}

constexpr Matrix get_head_weight(const HeadGemmOp& op, const Matrix& weight, int head) {
  return op.splits_columns ? get_head_columns(weight, head, op.head_count)
                           : weight.slice_rows(partition_evenly(weight.row_count, head, op.head_count));
}

template <class T>
__global__ void __launch_bounds__(kSimpleGemmThreads) head_gemm_kernel(HeadGemmOp op, Matrix weight) {
  chain_grid_dependency();
  const auto head = static_cast<int>(blockIdx.z);
  const Matrix input = get_head_columns(op.input, head, op.head_count);
  const Matrix output = get_head_columns(op.output, head, op.head_count);
  multiply_tile<T>(input.slice_columns({op.passthrough_size, input.column_count}), get_head_weight(op, weight, head),
                   [&](int row, int column, float sum) {
                     output.get_row<T>(row)[op.passthrough_size + column] = static_cast<T>(sum);
                   });
  if (blockIdx.y > 0) return;
  for (auto i = static_cast<int>(threadIdx.x); i < kSimpleGemmTileRows * op.passthrough_size; i += kSimpleGemmThreads) {
    const int row = static_cast<int>(blockIdx.x) * kSimpleGemmTileRows + i / op.passthrough_size;
    if (row < input.row_count) {
      output.get_row<T>(row)[i % op.passthrough_size] = input.get_row<T>(row)[i % op.passthrough_size];
    }
  }
}

}  // namespace

void launch_simple_gemm(CudaStream& stream, const Matrix& input, const Matrix& weight, const Matrix& output) {
  dispatch_type(weight.type, [&]<class T>(T) {
    launch(stream, simple_gemm_kernel<T>, get_simple_gemm_grid(input, weight, 1), input, weight, output);
  });
}

void launch_head_gemm(CudaStream& stream, const HeadGemmOp& op, const Matrix& weight) {
  const Matrix block = get_head_weight(op, weight, 0);
  require(op.passthrough_size % 2 == 0 && block.column_count % 2 == 0,
          "a head's parts, of sizes {} and {}, must be even on CUDA", op.passthrough_size, block.column_count);
  dispatch_type(weight.type, [&]<class T>(T) {
    launch(stream, head_gemm_kernel<T>, get_simple_gemm_grid(op.input, block, op.head_count), op, weight);
  });
}

}  // namespace rankwise::cuda
