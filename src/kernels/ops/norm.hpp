#pragma once

// Normalization of the residual stream, and of Q and K. See operations.hpp for the common contract.

#include <cstdint>

#include "core/matrix.hpp"
#include "kernels/ops/kv_cache.hpp"

namespace rankwise {

enum class NormKind : std::uint8_t { rms, layer, none };

struct Norm {
  NormKind kind = NormKind::rms;
  float epsilon = 0;
  const float* weight = nullptr;  ///< Null if `kind` is `none`.
  const float* bias = nullptr;    ///< Optional.
};

/// sum = (residual + update + update_bias) * sum_scale; output = norm(sum). `output` may alias `update`; no other
/// matrices overlap.
struct AddNormOp {
  Matrix residual;  ///< Optional.
  Matrix update;
  const float* update_bias = nullptr;  ///< Optional.
  Matrix sum;
  Norm norm;
  Matrix output;
  const float* sum_scale = nullptr;  ///< Optional: one value.

  constexpr float get_sum_scale() const { return sum_scale == nullptr ? 1 : *sum_scale; }
};

/// Computes each head's term of the mean square of Q and of K, for a norm that spans all heads of a layer. A rank
/// writes the terms of the heads that it owns, and zeros for the others, so the sum over the ranks is exact.
struct MeanSquaresOp {
  struct Part {
    Range columns;         ///< The columns of `qkv` that hold the owned heads.
    Index first_head = 0;  ///< The global index of the first owned head.
    Index global_head_count = 0;
  };

  Matrix qkv;
  Index head_size = 0;
  Part queries;
  Part keys;
  Matrix output;  ///< f32 [rows, global query heads + global KV heads]
};

/// Applies an RMS norm to Q and K, and passes each row to `epilogue`. It may overwrite `qkv`.
struct QkNormOp {
  Matrix qkv;
  /// Optional: the output of `MeanSquaresOp`, summed over the ranks. Without it, each head is normalized separately.
  Matrix mean_squares;
  float epsilon = 0;
  const float* weight = nullptr;  ///< For each column of [Q|K]; without `mean_squares`, for one Q and one K head.
  RopeCacheEpilogue epilogue;
  bool normalizes_values = false;  ///< Also normalizes each V head separately, without a weight.

  /// Returns the number of leading columns of `mean_squares` that belong to Q.
  constexpr Index get_query_term_count() const {
    return mean_squares.column_count - mean_squares.column_count / (epilogue.cache.heads.group_size + 1);
  }
};

}  // namespace rankwise
