#pragma once

// Matrix multiplications and their epilogues. See operations.hpp for the common contract.

#include <cstdint>
#include <optional>
#include <variant>

#include "kernels/ops/fixed_point.hpp"
#include "kernels/ops/kv_cache.hpp"
#include "kernels/ops/norm.hpp"
#include "kernels/weight.hpp"

namespace rankwise {

enum class Activation : std::uint8_t { silu, gelu, gelu_tanh, relu, clamped_swiglu };

/// `Activation::clamped_swiglu` is always gated, and is g * sigmoid(alpha * g) * (u + 1), where g = min(gate, limit)
/// and u = clamp(up, -limit, limit). The clamps propagate NaN.
struct SwigluParams {
  float alpha = 1;
  float limit = 0;
};

/// output = y. Unlike other outputs, this one may be f32 for any activation type.
struct StoreEpilogue {
  Matrix output;
};

/// output[i] = function(y[i]), or if `gated`, function(y[2i]) * y[2i + 1].
struct ActivationEpilogue {
  Activation function = Activation::silu;
  bool gated = false;
  Matrix output;
  SwigluParams swiglu;
};

/// Writes every word of `sums`: y as the fixed-point sum of its reduction blocks. The operation has no bias.
struct FixedPointEpilogue {
  ReductionBlocks blocks;
  FixedPointSums sums;
};

using Epilogue = std::variant<StoreEpilogue, ActivationEpilogue, RopeCacheEpilogue, FixedPointEpilogue>;

/// Computes y = input weightᵀ + bias, and passes y to `epilogue`. `weight` may have any format.
/// `input`, and the values of a quantized weight, may be rounded to the backend's dtype first.
struct LinearOp {
  /// Runs first, and its output is `input`. A backend that fuses the two may leave that matrix unwritten.
  std::optional<AddNormOp> prologue;
  Matrix input;
  const Weight* weight = nullptr;
  const float* bias = nullptr;  ///< Optional.
  Epilogue epilogue;

  /// Returns the operation that computes only `rows`.
  LinearOp slice_rows(Range rows) const;
};

/// output = sums / `kFixedPointScale`, or NaN in every column of a group whose overflow flag is set.
struct RoundSumsOp {
  FixedPointSums sums;
  Matrix output;
};

/// Multiplies each head of `input` by its own block of `weight`. `input` may be rounded to the backend's dtype first.
struct HeadGemmOp {
  Matrix input;
  const Weight* weight = nullptr;
  int head_count = 0;
  bool splits_columns = false;  ///< The blocks partition the columns of `weight` instead of its rows.
  int passthrough_size = 0;     ///< This many leading values of each head are copied, and precede its result.
  Matrix output;
};

}  // namespace rankwise
