// cuBLAS is column-major, so it sees each matrix here as its transpose, and is asked for outputᵀ = rightᵀ leftᵀ.

#include "kernels/cuda/gemm/blas.hpp"

#include <cublasLt.h>
#include <cublas_v2.h>

#include <map>
#include <optional>
#include <utility>

#include "core/error.hpp"
#include "core/shared_library.hpp"

namespace rankwise::cuda {

/// Everything that selects a cuBLASLt kernel for output = input weightᵀ.
struct GemmShape {
  auto operator<=>(const GemmShape&) const = default;

  cudaDataType operand_type;
  cudaDataType output_type;
  Index row_count;
  Index output_size;
  Index depth;
  Index input_stride;
  Index weight_stride;
  Index output_stride;
};

namespace {

constexpr std::size_t kWorkspaceBytes = 32 << 20;
constexpr float kOne = 1;
constexpr std::int32_t kIntegerOne = 1;
constexpr float kZero = 0;  // It has the bits of the integer too.

void check_blas(cublasStatus_t status, const char* call) {
  require(status != CUBLAS_STATUS_ALLOC_FAILED,
          "too little memory: cuBLAS cannot allocate its workspace; lower --kv-memory");
  require(status == CUBLAS_STATUS_SUCCESS, "cuBLAS: {} failed with status {}", call, static_cast<int>(status));
}

cudaDataType get_cuda_type(const Matrix& matrix) {
  switch (matrix.type) {
    case DType::f32: return CUDA_R_32F;
    case DType::f16: return CUDA_R_16F;
    case DType::bf16: return CUDA_R_16BF;
  }
  std::unreachable();
}

GemmShape get_shape(const ByteGemm& gemm) {
  const bool is_integer = gemm.encoding == WeightEncoding::int8;
  return {is_integer ? CUDA_R_8I : CUDA_R_8F_E4M3,
          is_integer ? CUDA_R_32I : CUDA_R_32F,
          gemm.row_count,
          gemm.output_size,
          gemm.depth,
          gemm.depth,
          gemm.depth,
          gemm.output_size};
}

}  // namespace

class Blas::Lt {
 public:
  Lt() { check_blas(cublasLtCreate(&handle_), "cublasLtCreate"); }
  Lt(const Lt&) = delete;
  Lt& operator=(const Lt&) = delete;
  ~Lt() { cublasLtDestroy(handle_); }

  bool supports(const GemmShape& shape) { return find_plan(shape).has_value(); }

  void multiply(const GemmShape& shape, const void* input, const void* weight, void* output, cudaStream_t stream) {
    std::optional<Plan>& plan = find_plan(shape);
    if (!plan) {
      fail("cuBLAS has no kernel for [{}, {}] by [{}, {}]", shape.row_count, shape.depth, shape.depth,
           shape.output_size);
    }
    Plan& p = *plan;
    const void* const one = shape.output_type == CUDA_R_32I ? static_cast<const void*>(&kIntegerOne) : &kOne;
    check_blas(cublasLtMatmul(handle_, &p.matmul, one, weight, &p.weight, input, &p.input, &kZero, output, &p.output,
                              output, &p.output, &p.heuristic.algo, workspace_.get(), kWorkspaceBytes, stream),
               "cublasLtMatmul");
  }

 private:
  struct Plan {
    cublasLtMatmulDescOpaque_t matmul;
    cublasLtMatrixLayoutOpaque_t weight;
    cublasLtMatrixLayoutOpaque_t input;
    cublasLtMatrixLayoutOpaque_t output;
    cublasLtMatmulHeuristicResult_t heuristic;
  };

  cublasLtMatrixLayoutOpaque_t make_layout(cudaDataType type, Index row_count, Index column_count, Index stride) const {
    cublasLtMatrixLayoutOpaque_t layout{};
    check_blas(cublasLtMatrixLayoutInit_internal(&layout, sizeof(layout), type, column_count, row_count, stride),
               "cublasLtMatrixLayoutInit");
    return layout;
  }

  std::optional<Plan>& find_plan(const GemmShape& shape) {
    const auto found = plans_.find(shape);
    return (found != plans_.end() ? found : plans_.emplace(shape, make_plan(shape)).first)->second;
  }

  std::optional<Plan> make_plan(const GemmShape& shape) const {
    Plan p{.weight = make_layout(shape.operand_type, shape.output_size, shape.depth, shape.weight_stride),
           .input = make_layout(shape.operand_type, shape.row_count, shape.depth, shape.input_stride),
           .output = make_layout(shape.output_type, shape.row_count, shape.output_size, shape.output_stride)};
    const bool is_integer = shape.output_type == CUDA_R_32I;
    check_blas(cublasLtMatmulDescInit_internal(&p.matmul, sizeof(p.matmul),
                                               is_integer ? CUBLAS_COMPUTE_32I : CUBLAS_COMPUTE_32F,
                                               is_integer ? CUDA_R_32I : CUDA_R_32F),
               "cublasLtMatmulDescInit");
    const cublasOperation_t transposed = CUBLAS_OP_T;
    check_blas(cublasLtMatmulDescSetAttribute(&p.matmul, CUBLASLT_MATMUL_DESC_TRANSA, &transposed, sizeof(transposed)),
               "cublasLtMatmulDescSetAttribute");

    cublasLtMatmulPreferenceOpaque_t preference{};
    check_blas(cublasLtMatmulPreferenceInit_internal(&preference, sizeof(preference)), "cublasLtMatmulPreferenceInit");
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t name, auto value) {
      check_blas(cublasLtMatmulPreferenceSetAttribute(&preference, name, &value, sizeof(value)),
                 "cublasLtMatmulPreferenceSetAttribute");
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceBytes);
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    for (const auto name : {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      prefer(name, std::uint32_t{16});
    }
    int result_count = 0;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        handle_, &p.matmul, &p.weight, &p.input, &p.output, &p.output, &preference, 1, &p.heuristic, &result_count);
    // The status for an unsupported operand type differs between GPUs.
    if (status == CUBLAS_STATUS_ALLOC_FAILED) check_blas(status, "cublasLtMatmulAlgoGetHeuristic");
    if (status != CUBLAS_STATUS_SUCCESS || result_count == 0) return std::nullopt;
    return p;
  }

  SharedLibrary library_{fmt::format("libcublasLt.so.{}", CUBLAS_VER_MAJOR)};
  RANKWISE_IMPORT(library_, cublasLtCreate);
  RANKWISE_IMPORT(library_, cublasLtDestroy);
  RANKWISE_IMPORT(library_, cublasLtMatmul);
  RANKWISE_IMPORT(library_, cublasLtMatmulAlgoGetHeuristic);
  RANKWISE_IMPORT(library_, cublasLtMatmulDescInit_internal);
  RANKWISE_IMPORT(library_, cublasLtMatmulDescSetAttribute);
  RANKWISE_IMPORT(library_, cublasLtMatmulPreferenceInit_internal);
  RANKWISE_IMPORT(library_, cublasLtMatmulPreferenceSetAttribute);
  RANKWISE_IMPORT(library_, cublasLtMatrixLayoutInit_internal);
  Buffer workspace_ = allocate_device(kWorkspaceBytes);
  cublasLtHandle_t handle_ = nullptr;
  std::map<GemmShape, std::optional<Plan>> plans_;
};

class Blas::CublasHandle {
 public:
  explicit CublasHandle(cudaStream_t stream) {
    check_blas(cublasCreate_v2(&handle_), "cublasCreate");
    check_blas(cublasSetStream_v2(handle_, stream), "cublasSetStream");
    check_blas(cublasSetMathMode(handle_, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION), "cublasSetMathMode");
  }
  CublasHandle(const CublasHandle&) = delete;
  CublasHandle& operator=(const CublasHandle&) = delete;
  ~CublasHandle() { cublasDestroy_v2(handle_); }

  void multiply(const Batched& left, const Batched& right, bool transpose_right, float scale, const Batched& output,
                Index batch_count) {
    const Matrix& a = right.first;
    const Matrix& b = left.first;
    const Matrix& c = output.first;
    check_blas(cublasGemmStridedBatchedEx_64(
                   handle_, transpose_right ? CUBLAS_OP_T : CUBLAS_OP_N, CUBLAS_OP_N, c.column_count, c.row_count,
                   b.column_count, &scale, a.data, get_cuda_type(a), a.stride, right.row_stride * a.stride, b.data,
                   get_cuda_type(b), b.stride, left.row_stride * b.stride, &kZero, c.data, get_cuda_type(c), c.stride,
                   output.row_stride * c.stride, batch_count, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
               "cublasGemmStridedBatchedEx");
  }

 private:
  SharedLibrary library_{fmt::format("libcublas.so.{}", CUBLAS_VER_MAJOR)};
  RANKWISE_IMPORT(library_, cublasCreate_v2);
  RANKWISE_IMPORT(library_, cublasDestroy_v2);
  RANKWISE_IMPORT(library_, cublasSetStream_v2);
  RANKWISE_IMPORT(library_, cublasSetMathMode);
  RANKWISE_IMPORT(library_, cublasGemmStridedBatchedEx_64);
  cublasHandle_t handle_ = nullptr;
};

Blas::Blas(CudaStream& stream) : stream_(stream) {}

Blas::~Blas() = default;

void Blas::load() {
  if (!lt_) lt_ = std::make_unique<Lt>();
}

void Blas::multiply(const Matrix& input, const Matrix& weight, const Matrix& output) {
  load();
  lt_->multiply({get_cuda_type(input), get_cuda_type(output), input.row_count, weight.row_count, input.column_count,
                 input.stride, weight.stride, output.stride},
                input.data, weight.data, output.data, stream_.get_handle());
}

bool Blas::supports(const ByteGemm& gemm) {
  load();
  return lt_->supports(get_shape(gemm));
}

void Blas::multiply(const ByteGemm& gemm) {
  load();
  lt_->multiply(get_shape(gemm), gemm.input, gemm.weight, gemm.sums, stream_.get_handle());
}

void Blas::multiply_batched(const Batched& left, const Batched& right, bool transpose_right, float scale,
                            const Batched& output, Index batch_count) {
  if (!cublas_) cublas_ = std::make_unique<CublasHandle>(stream_.get_handle());
  cublas_->multiply(left, right, transpose_right, scale, output, batch_count);
}

}  // namespace rankwise::cuda
