#pragma once

// The inner loops, compiled once per instruction set. The rest of the CPU backend is scalar C++ that calls them.

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <string_view>
#include <utility>

#include "kernels/cpu/cpu_backend.hpp"
#include "kernels/cpu/delta_net_params.hpp"
#include "kernels/cpu/panels.hpp"
#include "kernels/cpu/quantized_panels.hpp"
#include "kernels/operations.hpp"

namespace rankwise::cpu {

/// The f32 lane count of the widest vector. A padded array has capacity for a multiple of this many elements.
inline constexpr Index kMaxLanes = 16;
/// The maximum row count of a GEMM register tile.
inline constexpr Index kTileRows = 6;

/// Returns how many bytes ahead a GEMM prefetches in each strip of a weight. With one tile of rows it reads each cache
/// line once, and a short distance is fastest. Otherwise it prefetches the next block, while it reuses this one.
constexpr Index get_prefetch_distance(bool has_one_tile, Index block_bytes) {
  return has_one_tile ? 1024 : block_bytes / kStripCount;
}

/// The FP8 microkernel loads each code as its value divided by this, which is its value as the high bits of an f16.
inline constexpr float kFp8Divisor = 256;

/// output = start + left rightᵀ. Each element is accumulated sequentially along `depth`, for every shape.
/// This holds raw pointers, because calls are short and copies of `Matrix` views stall on store forwarding.
struct GemmParams {
  Index row_count = 0;
  Index column_count = 0;  ///< At most `kPanelRows`.
  Index depth = 0;
  Strided<const void> left;    ///< In the operand type. An odd `depth` is followed by a zero.
  Strided<const void> right;   ///< Part of a panel; the stride is a step's row count. Loads overrun by a vector.
  Strided<const float> start;  ///< Optional; padded. It may be `output`, or have a stride of zero.
  Strided<float> output;       ///< Padded.
  /// The start of a range with the layout of `right`, which is prefetched at a constant rate during the GEMM.
  const std::byte* prefetch_address = nullptr;
  Index strip_stride = 0;  ///< `Panels::get_strip_stride` of `right`, if it has strips.
};

/// The softmax denominator over a subset of a row's scores: `exp_sum` is the sum of exp(score - max_score).
struct SoftmaxState {
  float max_score = std::numeric_limits<float>::lowest();
  float exp_sum = 0;
};

/// Unnormalized attention over a subset of the keys: for each query, the values weighted by exp(score - max_score).
struct PartialAttention {
  Matrix sums;  ///< f32, padded
  SoftmaxState* softmax = nullptr;
};

using GemmKernel = void (*)(const GemmParams& gemm);

struct Simd {
  std::string_view name;
  DType dtype;
  /// The type of a GEMM's left operand: bf16 if `dtype` is bf16 and the CPU has bf16 dot products, otherwise f32.
  DType operand_type;

  /// The right operand has `dtype`.
  GemmKernel multiply;
  /// Both operands are f32.
  GemmKernel multiply_f32;
  /// The right operand holds unscaled codes, and the left operand is f32.
  GemmKernel multiply_fp8;
  GemmKernel multiply_int8;
  /// output = start + sums * scales, with a scale for each column. `sums` has the layout of `output`; both are padded.
  void (*add_scaled)(Strided<const float> start, const float* sums, const float* scales, const Matrix& output);
  /// Writes `columns` of one panel of a 4-bit weight as an f32 panel of `kPanelRows` rows.
  void (*dequantize)(const QuantizedPanels& weight, Index panel, Range columns, float* target);
  /// Writes `factor * values`, which are in the order of the stored columns, as an input row of `multiply_integer`.
  void (*quantize_row)(const QuantizedPanels& weight, const float* values, float factor, std::byte* target);
  void (*multiply_integer)(const IntegerGemmParams& gemm);

  /// target = factor * source, rounded to `type` and padded with zeros.
  void (*convert_from_f32)(const float* source, Index count, float factor, DType type, std::byte* target);
  /// Converts elements of `dtype` to f32.
  void (*convert_to_f32)(const std::byte* source, Index count, float* target);
  /// `source` is padded. Faster than memcpy for a few vectors.
  void (*copy)(const float* source, Index count, float* target);
  void (*add_norm)(const AddNormOp& op, Index row);
  /// `y` is padded to two vectors.
  void (*activate)(const Matrix& y, const ActivationEpilogue& activate);
  void (*apply_sigmoid_gate)(const float* gates, float* values, Index count);
  void (*apply_softcap)(float cap, float* values, Index count);
  /// Multiplies `count / 2` complex numbers in place.
  void (*rotate)(float* values, const float* cos_sin, Index count);
  /// target = elu(source) + 1. `target` is padded.
  void (*apply_feature_map)(const float* source, Index count, float* target);
  DeltaNetKernels delta_net;
  /// Returns Σ max(query · min, query · max). The minima are padded elements of `dtype`; the maxima start `size` later.
  float (*compute_score_bound)(std::span<const float> query, const std::byte* key_minima, Index size);

  /// Adds the padded f32 sums of one reduction block to one group of fixed-point sums, and sets the overflow flags.
  void (*add_fixed_point)(const Matrix& block_sums, Strided<std::int64_t> sums, std::int64_t* overflow_flags);
  void (*round_sums)(const RoundSumsOp& op, Index row);

  /// weights = exp(scores - row maximum), in the operand type. `count` columns are a multiple of `kMaxLanes`.
  void (*compute_softmax_weights)(const Matrix& scores, Index count, const Matrix& weights, SoftmaxState* softmax);
  /// Merges `part` into `merged`.
  void (*merge_partial)(const PartialAttention& part, const PartialAttention& merged);

  /// Returns the maximum, or NaN if any logit is not finite. `logits` is not empty.
  float (*find_max_logit)(std::span<const float> logits);
  /// Returns `PartialLogprobs::exp_sum` for at most 2,047 finite logits.
  std::uint64_t (*sum_fixed_point_exp)(std::span<const float> logits, float max_logit);
  /// Writes each `SamplingState::get_logit_gap` that is in `range` to the padded array `gaps`. Returns their count.
  Index (*filter_logit_gaps)(std::span<const float> logits, float max_logit, const SamplingState& state, Range range,
                             std::int32_t* gaps);
  /// Reads a multiple of 4 KiB at full memory bandwidth.
  std::uint32_t (*compute_checksum)(std::span<const std::byte> bytes);
  /// Runs only the multiply-add instruction of `dtype` (for `dense`), or of the integer GEMM for `int8` or `int4`, for
  /// tens of microseconds. Returns the FLOP count.
  Index (*run_peak_loop)(WeightEncoding encoding);

  GemmKernel get_gemm_kernel(WeightEncoding encoding) const {
    switch (encoding) {
      case WeightEncoding::dense: return multiply;
      case WeightEncoding::fp8_e4m3: return multiply_fp8;
      case WeightEncoding::int8: return multiply_int8;
      case WeightEncoding::int4:
      case WeightEncoding::fp4_e2m1: return multiply_f32;  // After `dequantize`.
    }
    std::unreachable();
  }
};

Simd select_simd(DType dtype, InstructionSet limit);

}  // namespace rankwise::cpu
