// Row-wise kernels.

#include "core/error.hpp"
#include "kernels/cuda/common/add_norm.cuh"
#include "kernels/cuda/gemm/epilogue.cuh"
#include "kernels/cuda/gemm/quantized_row.cuh"
#include "kernels/cuda/gemm/weights.hpp"

namespace rankwise::cuda {
namespace {

constexpr int kRowThreads = 256;
constexpr int kMaxNormThreads = 1024;
constexpr int kVectorsPerThread = 2;  // In the epilogue kernel.

template <class T>
__device__ Floats<8> load_vector(const Matrix& source, Index row, int column) {
  return load<8>(source.get_row<T>(row) + column);
}

template <class T>
__device__ Floats<8> load_vector(const QuantizedMatrix& source, Index row, int column) {
  return QuantizedRow(source, static_cast<int>(row)).load_elements<8>(column);
}

/// Copies `scale` times row `from` of the source, or zeros if there is no such row, to this block's row of the target.
template <class T, class Source>
__device__ void copy_row(const Source& source, Index from, const Matrix& target, float scale = 1) {
  const bool exists = from >= 0 && from < source.row_count;
  for (int column = static_cast<int>(threadIdx.x) * 8; column < target.column_count; column += kRowThreads * 8) {
    Floats<8> chunk = exists ? load_vector<T>(source, from, column) : Floats<8>{};
#pragma unroll
    for (float& value : chunk.values) value *= scale;
    store(target.get_row<T>(blockIdx.x) + column, chunk, static_cast<int>(target.column_count) - column);
  }
}

template <class T, class Table>
__global__ void embed_kernel(EmbedOp op, Table table) {
  chain_grid_dependency();
  const Token id = op.ids[blockIdx.x];
  copy_row<T>(table, (id < 0 ? unpack_token(op.previous_samples[-1 - id]) : id) - Index{op.first_id}, op.output,
              op.scale);
}

template <class T>
__global__ void gather_kernel(GatherOp op) {
  chain_grid_dependency();
  copy_row<T>(op.input, op.rows[blockIdx.x], op.output);
}

template <class T>
__global__ void scale_queries_kernel(ScaleQueriesOp op) {
  chain_grid_dependency();
  const float factor = op.scaling.compute_factor(op.positions[blockIdx.x]);
  if (factor != 1) copy_row<T>(op.queries, blockIdx.x, op.queries, factor);
}

template <class T>
__global__ void sigmoid_gate_kernel(SigmoidGateOp op) {
  chain_grid_dependency();
  const Index column = Index{blockIdx.y} * kRowThreads + threadIdx.x;
  if (column >= op.values.column_count) return;
  T& value = op.values.get_row<T>(blockIdx.x)[column];
  const auto gate = static_cast<float>(op.gates.get_row<T>(blockIdx.x)[column]);
  value = static_cast<T>(static_cast<float>(value) / (1 + expf(-gate)));
}

__global__ void softcap_kernel(SoftcapOp op) {
  chain_grid_dependency();
  const Index column = Index{blockIdx.y} * kRowThreads + threadIdx.x;
  if (column >= op.logits.column_count) return;
  float& logit = op.logits.get_row<float>(blockIdx.x)[column];
  logit = op.cap * tanhf(logit / op.cap);
}

__global__ void cos_sin_kernel(RopeCosSinOp op) {
  chain_grid_dependency();
  for (unsigned pair = threadIdx.x; pair < op.output.column_count / 2; pair += blockDim.x) {
    const float frequency = op.frequencies[op.table_offsets[blockIdx.x] + pair];
    store(op.output.get_row<float>(blockIdx.x) + 2 * pair,
          compute_cos_sin(op.positions[blockIdx.x], frequency, op.scale));
  }
}

template <class T, int kChunks, bool kSimple>
__global__ void __launch_bounds__(kMaxNormThreads) add_norm_kernel(const __grid_constant__ AddNormOp op) {
  __shared__ float slots[kNormSlots];
  launch_dependent_grid();
  prefetch_parameter(op);
  AddNormRow<T, kChunks, kSimple> row(op, blockIdx.x, static_cast<int>(blockDim.x));
  T* const output = op.output.get_row<T>(blockIdx.x);
  wait_for_grid_dependency();
  row.run(true, slots, output);
}

template <class T, class Y, int kCount>
__global__ void epilogue_kernel(const __grid_constant__ DeviceEpilogue epilogue, Matrix y) {
  chain_grid_dependency();
  const auto row = static_cast<int>(blockIdx.x);
  const auto get_column = [](int i) {
    return static_cast<int>((blockIdx.y * kVectorsPerThread + i) * blockDim.x + threadIdx.x) * kCount;
  };
  Packed<Y, kCount> raw[kVectorsPerThread] = {};
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i) {
    if (y.data != nullptr && get_column(i) < epilogue.get_width()) {
      raw[i] = load_packed<kCount>(y.get_row<Y>(row) + get_column(i));
    }
  }
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i) {
    epilogue.finish<T>(epilogue.prepare<T, kCount>(row, get_column(i)), raw[i].unpack());
  }
}

template <class T>
__global__ void round_sums_kernel(RoundSumsOp op) {
  chain_grid_dependency();
  const Index column = Index{blockIdx.y} * kRowThreads + threadIdx.x;
  if (column >= op.sums.column_count) return;
  const bool has_overflow = op.sums.get_overflow_flags(blockIdx.x)[column / FixedPointSums::kGroupSize] > 0;
  const float sum = static_cast<float>(op.sums.get_row(blockIdx.x)[column]) / kFixedPointScale;
  op.output.get_row<T>(blockIdx.x)[column] = static_cast<T>(has_overflow ? NAN : sum);
}

Grid make_block_per_row_grid(const Matrix& matrix, int threads = kRowThreads) {
  return {dim3(matrix.row_count), threads};
}

Grid make_thread_per_element_grid(const Matrix& matrix) {
  return {dim3(matrix.row_count, ceil_div(matrix.column_count, kRowThreads)), kRowThreads};
}

}  // namespace

void embed(CudaStream& stream, const EmbedOp& op) {
  const auto look_up = [&]<class Table>(const Table& table) {
    dispatch_type(op.output.type, [&]<class T>(T) {
      launch(stream, embed_kernel<T, Table>, make_block_per_row_grid(op.output), op, table);
    });
  };
  if (op.table->get_format().is_quantized()) return look_up(DeviceWeight::get_quantized_matrix(*op.table));
  look_up(DeviceWeight::get_matrix(*op.table));
}

void gather(CudaStream& stream, const GatherOp& op) {
  dispatch_type(op.input.type,
                [&]<class T>(T) { launch(stream, gather_kernel<T>, make_block_per_row_grid(op.output), op); });
}

void compute_rope_cos_sin(CudaStream& stream, const RopeCosSinOp& op) {
  launch(stream, cos_sin_kernel, make_block_per_row_grid(op.output, 2 * kWarpSize), op);
}

void scale_queries(CudaStream& stream, const ScaleQueriesOp& op) {
  dispatch_type(op.queries.type,
                [&]<class T>(T) { launch(stream, scale_queries_kernel<T>, make_block_per_row_grid(op.queries), op); });
}

void apply_sigmoid_gate(CudaStream& stream, const SigmoidGateOp& op) {
  const Grid grid = make_thread_per_element_grid(op.values);
  dispatch_type(op.values.type, [&]<class T>(T) { launch(stream, sigmoid_gate_kernel<T>, grid, op); });
}

void apply_softcap(CudaStream& stream, const SoftcapOp& op) {
  launch(stream, softcap_kernel, make_thread_per_element_grid(op.logits), op);
}

void add_norm(CudaStream& stream, const AddNormOp& op) {
  constexpr int kChunks = 2;
  const auto threads =
      static_cast<int>(round_up(ceil_div(op.update.column_count, kChunks * kNormVectorWidth), kWarpSize));
  require(threads <= kMaxNormThreads, "hidden_size={} exceeds the CUDA backend's limit of {}", op.update.column_count,
          kMaxNormThreads * kChunks * kNormVectorWidth);
  require(reinterpret_cast<std::uintptr_t>(op.update.data) % 16 == 0,
          "the CUDA backend normalizes rows that start at a multiple of 16 bytes; with MLA, qk_rope_head_dim must be "
          "a multiple of 8");
  dispatch_type(op.update.type, [&]<class T>(T) {
    const auto kernel = is_simple_rms_norm(op) ? add_norm_kernel<T, kChunks, true> : add_norm_kernel<T, kChunks, false>;
    launch(stream, kernel, make_block_per_row_grid(op.update, threads), op);
  });
}

void round_sums(CudaStream& stream, const RoundSumsOp& op) {
  const Grid grid = make_thread_per_element_grid(op.output);
  dispatch_type(op.output.type, [&]<class T>(T) { launch(stream, round_sums_kernel<T>, grid, op); });
}

void launch_epilogue(CudaStream& stream, const LinearOp& op, const Matrix& y, DType type) {
  const DeviceEpilogue epilogue(op);
  const auto run = [&](auto kernel, int count) {
    const Index thread_count = ceil_div(y.column_count, kVectorsPerThread * count);
    const Index block_count = ceil_div(thread_count, kRowThreads);
    launch(stream, kernel,
           {dim3(y.row_count, block_count), static_cast<int>(round_up(ceil_div(thread_count, block_count), kWarpSize))},
           epilogue, y);
  };
  dispatch_type(type, [&]<class T>(T) {
    if (y.type != type) return run(epilogue_kernel<T, float, 2>, 2);
    if (epilogue.supports_width(8)) return run(epilogue_kernel<T, T, 8>, 8);
    run(epilogue_kernel<T, T, 2>, 2);
  });
}

}  // namespace rankwise::cuda
