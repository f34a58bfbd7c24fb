#pragma once

// The launchers of the GEMM kernels. `weight` is the matrix of `op.weight`.

#include <optional>

#include "kernels/cuda/common/stream.hpp"
#include "kernels/cuda/gemm/quantized_matrix.hpp"
#include "kernels/cuda/peer_group.hpp"

namespace rankwise::cuda {

inline constexpr int kMaxStreamedRows = 64;

/// A memory-bound GEMM of few rows, or an exact one of any number. It runs the prologue too. With `peers`, the output
/// is the sum over the ranks.
bool supports_streaming_gemm(const LinearOp& op, bool exact);
void launch_streaming_gemm(CudaStream& stream, const LinearOp& op, const Matrix& weight, bool exact,
                           const PeerGroup& peers = {});

/// The same for one row.
bool supports_gemv(const LinearOp& op);
void launch_gemv(CudaStream& stream, const LinearOp& op, const Matrix& weight, const PeerGroup& peers);
void launch_gemv(CudaStream& stream, const LinearOp& op, const QuantizedMatrix& weight, const PeerGroup& peers);

/// A compute-bound GEMM, which is exact. It does not run the prologue.
bool prefers_tiled_gemm(const DeviceProperties& device, const LinearOp& op, bool exact);
void launch_tiled_gemm(CudaStream& stream, const LinearOp& op, const Matrix& weight);

/// Runs `op` and its prologue with a kernel that reads its quantized weight directly. Returns false if the weight is
/// dense, or must or should be dequantized first. `peers` requires at most `kMaxStreamedRows` rows.
bool try_quantized_gemm(CudaStream& stream, const LinearOp& op, const PeerGroup& peers = {});
/// Returns true if `try_quantized_gemm` takes every GEMM of `weight` in `dtype`, except those with irregular heads.
bool avoids_dequantization(const DeviceProperties& device, const QuantizedMatrix& weight, DType dtype);

/// The streaming GEMM of a quantized weight, which is read once for each `kMaxStreamedRows` rows.
bool supports_quantized_streaming_gemm(const DeviceProperties& device, const LinearOp& op,
                                       const QuantizedMatrix& weight);
void launch_quantized_streaming_gemm(CudaStream& stream, const LinearOp& op, const QuantizedMatrix& weight,
                                     const PeerGroup& peers);

/// The tiled GEMM of a quantized weight, which does not run the prologue.
struct QuantizedTiledPlan {
  Index cycle_count;  ///< An estimate.
  void (*launch)(CudaStream& stream, const LinearOp& op, const QuantizedMatrix& weight);
};
/// Returns the fastest variant, if there is one. `weight` supports the streaming GEMM.
std::optional<QuantizedTiledPlan> plan_quantized_tiled_gemm(const DeviceProperties& device, const LinearOp& op,
                                                            const QuantizedMatrix& weight);

/// An input in 8 bits, with a scale for each row.
struct QuantizedInput {
  Matrix code_pairs;  ///< Rows of whole tiles, as the chunks of quantized_matrix.hpp. The type has 16 bits.
  float* scales;      ///< Padded to a multiple of `kMaxTileTokens`.
  std::byte* extra_scratch;
};
inline constexpr int kMaxTileTokens = 256;
/// The result is in the stream's scratch memory. The caller may use `extra_bytes` more of it.
QuantizedInput quantize_input(CudaStream& stream, const Matrix& input, WeightEncoding encoding, Index extra_bytes = 0);

class Blas;
/// Runs `op` and its prologue on 8-bit tensor cores through cuBLASLt. Returns false unless the weight allows that, it
/// has one scale for each row, and the GPU supports its encoding.
bool try_byte_gemm(CudaStream& stream, Blas& blas, const LinearOp& op);

/// Returns a matrix in the stream's scratch memory, whose column c is column `order[c]` of the 16-bit `input`.
Matrix permute_columns(CudaStream& stream, const Matrix& input, const std::int32_t* order);

/// An exact row-parallel GEMM, whose result is in fixed point.
void launch_fixed_point_gemm(CudaStream& stream, const Matrix& input, const Matrix& weight,
                             const FixedPointEpilogue& epilogue);

/// An exact GEMM of any dtype and shape, without a pipeline: output = input weightᵀ. The output is f32.
void launch_simple_gemm(CudaStream& stream, const Matrix& input, const Matrix& weight, const Matrix& output);
void launch_head_gemm(CudaStream& stream, const HeadGemmOp& op, const Matrix& weight);

/// `records` is in pinned memory.
void scatter_records(cudaStream_t stream, const RowRecords& records, const QuantizedMatrix& target);
/// target = source, rounded to the type of `target`. It also writes the padding of each row.
void dequantize(CudaStream& stream, const QuantizedMatrix& source, const Matrix& target);

}  // namespace rankwise::cuda
