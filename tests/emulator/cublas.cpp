// cuBLAS and cuBLASLt GEMMs with beta = 0, computed in f32 in stream order. Matrices are column-major.

#include <cublasLt.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>

#include "emulator/device.hpp"
#include "kernels/weight.hpp"

struct cublasContext {
  cudaStream_t stream = nullptr;
};

namespace rankwise::emulator {
namespace {

struct Fp8 {
  Fp8() = default;
  Fp8(float value) : code(encode_fp8(value)) {}                                     // NOLINT(*-explicit-*)
  operator float() const { return decode_weight(WeightEncoding::fp8_e4m3, code); }  // NOLINT(*-explicit-*)

  std::uint8_t code = 0;
};

/// Element (i, j) is at `i * i_stride + j * j_stride`, plus `batch_stride` for each earlier matrix of the batch.
struct GemmOperand {
  const void* data;
  cudaDataType type;
  std::int64_t i_stride;
  std::int64_t j_stride;
  std::int64_t batch_stride = 0;
};

/// C(m, n) = alpha * the sum of A(m, k) * B(k, n).
struct Gemm {
  std::int64_t m, n, k;
  float alpha;
  GemmOperand a, b, c;
  std::int64_t batch_count = 1;
};

GemmOperand make_operand(const void* data, cudaDataType type, cublasOperation_t operation, std::int64_t stride,
                         std::int64_t batch_stride = 0) {
  return operation == CUBLAS_OP_N ? GemmOperand{data, type, 1, stride, batch_stride}
                                  : GemmOperand{data, type, stride, 1, batch_stride};
}

/// Calls `visit(element, value)` for the submatrix that starts at element `offset`, with `values` in column-major
/// order.
void visit_elements(const GemmOperand& matrix, std::int64_t offset, std::int64_t i_count, std::int64_t j_count,
                    std::int64_t values_stride, float* values, auto visit) {
  const auto visit_all = [&]<class T>(T) {
    T* const data = static_cast<T*>(const_cast<void*>(matrix.data)) + offset;
    for (std::int64_t j = 0; j < j_count; ++j) {
      for (std::int64_t i = 0; i < i_count; ++i) {
        visit(data[i * matrix.i_stride + j * matrix.j_stride], values[j * values_stride + i]);
      }
    }
  };
  switch (matrix.type) {
    case CUDA_R_32F: return visit_all(float{});
    case CUDA_R_16F: return visit_all(half{});
    case CUDA_R_16BF: return visit_all(__nv_bfloat16{});
    case CUDA_R_8I: return visit_all(std::int8_t{});
    case CUDA_R_32I: return visit_all(std::int32_t{});
    case CUDA_R_8F_E4M3: return visit_all(Fp8{});
  }
}

void execute_gemm(const Gemm& gemm) {
  constexpr std::int64_t kPanelRows = 64;
  const auto load = [](const auto& element, float& value) { value = element; };
  std::vector<float> panel(kPanelRows * gemm.k);
  std::vector<float> b(gemm.k * gemm.n);
  for (std::int64_t batch = 0; batch < gemm.batch_count; ++batch) {
    visit_elements(gemm.b, batch * gemm.b.batch_stride, gemm.k, gemm.n, gemm.k, b.data(), load);
    for (std::int64_t row = 0; row < gemm.m; row += kPanelRows) {
      const std::int64_t row_count = std::min(kPanelRows, gemm.m - row);
      visit_elements(gemm.a, batch * gemm.a.batch_stride + row * gemm.a.i_stride, row_count, gemm.k, kPanelRows,
                     panel.data(), load);
      for (std::int64_t column = 0; column < gemm.n; ++column) {
        float sums[kPanelRows] = {};
        for (std::int64_t k = 0; k < gemm.k; ++k) {
#pragma GCC unroll 64
          for (int i = 0; i < kPanelRows; ++i) sums[i] += panel[k * kPanelRows + i] * b[column * gemm.k + k];
        }
        visit_elements(gemm.c, batch * gemm.c.batch_stride + row + column * gemm.c.j_stride, row_count, 1, 0, sums,
                       [&](auto& element, float sum) { element = gemm.alpha * sum; });
      }
    }
  }
}

cublasStatus_t enqueue_gemm(cudaStream_t stream, const Gemm& gemm, const void* beta) {
  verify(*static_cast<const float*>(beta) == 0, "only beta = 0 is emulated");
  if (gemm.a.type != gemm.b.type || gemm.c.j_stride < gemm.m) return CUBLAS_STATUS_INVALID_VALUE;
  enqueue_command(stream, [gemm] { execute_gemm(gemm); });
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace
}  // namespace rankwise::emulator

using rankwise::emulator::enqueue_gemm;
using rankwise::emulator::make_operand;

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
  *handle = new cublasContext;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t /*handle*/, cublasMath_t /*mode*/) { return CUBLAS_STATUS_SUCCESS; }

cublasStatus_t cublasGemmStridedBatchedEx_64(cublasHandle_t handle, cublasOperation_t a_operation,
                                             cublasOperation_t b_operation, std::int64_t m, std::int64_t n,
                                             std::int64_t k, const void* alpha, const void* a, cudaDataType a_type,
                                             std::int64_t a_stride, long long a_batch_stride, const void* b,
                                             cudaDataType b_type, std::int64_t b_stride, long long b_batch_stride,
                                             const void* beta, void* c, cudaDataType c_type, std::int64_t c_stride,
                                             long long c_batch_stride, std::int64_t batch_count,
                                             cublasComputeType_t /*compute_type*/, cublasGemmAlgo_t /*algorithm*/) {
  return enqueue_gemm(
      handle->stream,
      {m, n, k, *static_cast<const float*>(alpha), make_operand(a, a_type, a_operation, a_stride, a_batch_stride),
       make_operand(b, b_type, b_operation, b_stride, b_batch_stride),
       make_operand(c, c_type, CUBLAS_OP_N, c_stride, c_batch_stride), batch_count},
      beta);
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  *handle = nullptr;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t /*handle*/) { return CUBLAS_STATUS_SUCCESS; }

cublasStatus_t cublasLtMatrixLayoutInit_internal(cublasLtMatrixLayout_t layout, std::size_t /*size*/, cudaDataType type,
                                                 std::uint64_t row_count, std::uint64_t column_count,
                                                 std::int64_t stride) {
  *layout = {type, static_cast<std::int64_t>(row_count), static_cast<std::int64_t>(column_count), stride};
  return stride >= layout->row_count ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasLtMatmulDescInit_internal(cublasLtMatmulDesc_t descriptor, std::size_t /*size*/,
                                               cublasComputeType_t /*compute_type*/, cudaDataType /*scale_type*/) {
  *descriptor = {};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t descriptor, cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, std::size_t size) {
  if (size != sizeof(cublasOperation_t)) return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(&descriptor->operations[attribute], value, size);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceInit_internal(cublasLtMatmulPreference_t /*preference*/, std::size_t /*size*/) {
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t /*preference*/,
                                                    cublasLtMatmulPreferenceAttributes_t /*attribute*/,
                                                    const void* /*value*/, std::size_t /*size*/) {
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t /*descriptor*/,
                                              cublasLtMatrixLayout_t /*a*/, cublasLtMatrixLayout_t /*b*/,
                                              cublasLtMatrixLayout_t /*c*/, cublasLtMatrixLayout_t /*d*/,
                                              cublasLtMatmulPreference_t /*preference*/, int /*max_count*/,
                                              cublasLtMatmulHeuristicResult_t* /*results*/, int* count) {
  *count = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t descriptor, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* /*c*/,
                              cublasLtMatrixLayout_t /*c_layout*/, void* d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* /*algorithm*/, void* /*workspace*/,
                              std::size_t /*workspace_bytes*/, cudaStream_t stream) {
  const auto [a_operation, b_operation] = descriptor->operations;
  const std::int64_t k = a_operation == CUBLAS_OP_N ? a_layout->column_count : a_layout->row_count;
  const float factor = d_layout->type == CUDA_R_32I ? static_cast<float>(*static_cast<const std::int32_t*>(alpha))
                                                    : *static_cast<const float*>(alpha);
  return enqueue_gemm(stream,
                      {d_layout->row_count, d_layout->column_count, k, factor,
                       make_operand(a, a_layout->type, a_operation, a_layout->stride),
                       make_operand(b, b_layout->type, b_operation, b_layout->stride),
                       make_operand(d, d_layout->type, CUBLAS_OP_N, d_layout->stride)},
                      beta);
}
