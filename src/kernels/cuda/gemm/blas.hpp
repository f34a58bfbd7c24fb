#pragma once

#include <memory>

#include "kernels/cuda/common/stream.hpp"

namespace rankwise::cuda {

/// The first of several matrices, which start `row_stride` rows apart.
struct Batched {
  Matrix first;
  Index row_stride = 0;
};

/// sums = input weightᵀ for contiguous matrices of 8-bit codes. The sums are int32 for int8, and f32 for FP8.
struct ByteGemm {
  WeightEncoding encoding = WeightEncoding::int8;
  Index row_count = 0;
  Index output_size = 0;  ///< A multiple of 16, as is `depth`.
  Index depth = 0;
  const void* input = nullptr;
  const void* weight = nullptr;
  void* sums = nullptr;
};

/// GEMMs by cuBLAS, which is loaded on first use. Accumulation is in f32, and f32 inputs are never rounded to TF32.
class Blas {
 public:
  explicit Blas(CudaStream& stream);
  ~Blas();

  /// Sets up `multiply` ahead of its first use.
  void load();
  /// output = input weightᵀ
  void multiply(const Matrix& input, const Matrix& weight, const Matrix& output);
  /// Returns true if cuBLASLt has a kernel for the encoding and shape of `gemm` on this GPU.
  bool supports(const ByteGemm& gemm);
  void multiply(const ByteGemm& gemm);
  /// Computes `batch_count` times output = scale · left · right, or with `transpose_right`, left · rightᵀ.
  void multiply_batched(const Batched& left, const Batched& right, bool transpose_right, float scale,
                        const Batched& output, Index batch_count);

 private:
  class Lt;
  class CublasHandle;

  CudaStream& stream_;
  std::unique_ptr<Lt> lt_;
  std::unique_ptr<CublasHandle> cublas_;
};

}  // namespace rankwise::cuda
