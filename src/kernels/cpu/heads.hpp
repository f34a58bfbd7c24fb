#pragma once

// Per-head operations: RoPE factors, QK norms and GEMMs.

#include <span>

#include "kernels/cpu/memory.hpp"
#include "kernels/cpu/simd.hpp"
#include "kernels/cpu/thread_pool.hpp"

namespace rankwise::cpu {

/// Writes one row of the output of `RopeCosSinOp`.
void write_cos_sin(Index position, std::span<const float> frequencies, float scale, float* cos_sin);

float compute_mean_square(std::span<const float> head);
/// Normalizes `head` in place.
void apply_rms_norm(std::span<float> head, float mean_square, float epsilon, const float* weight);

void write_mean_squares(const MeanSquaresOp& op, Index row);
/// Normalizes the Q and K heads of `row` in place.
void normalize_qk_heads(const QkNormOp& op, Index row);

/// output = left blockᵀ, where block is `rows` of `weight` and `left.columns` columns from `first_column`.
/// `left` has the operand type, and each row of `output` has capacity for `rows.size() + kMaxLanes` values.
void multiply_block(const Simd& simd, const Matrix& left, const Weight& weight, Range rows, Index first_column,
                    const Matrix& output);

class HeadGemm {
 public:
  HeadGemm(const Simd& simd, ThreadPool& pool) : simd_(simd), pool_(pool) {}

  void run(const HeadGemmOp& op);

 private:
  const Simd& simd_;
  ThreadPool& pool_;
  Scratch operands_, outputs_;
};

}  // namespace rankwise::cpu
