#pragma once

// Row lookups: token embeddings, row gathers and positional factors. See operations.hpp for the common contract.

#include <cmath>
#include <cstdint>

#include "core/matrix.hpp"
#include "kernels/ops/sampling_math.hpp"
#include "kernels/weight.hpp"

namespace rankwise {

/// output[r] = scale * table[ids[r] - first_id], or zeros if `table` has no such row. A negative id is a placeholder
/// for `unpack_token(previous_samples[-1 - id])`, a token that the host has not read yet.
struct EmbedOp {
  const Weight* table = nullptr;  ///< Dense, or int8 with one group.
  Token first_id = 0;
  const Token* ids = nullptr;
  const PackedArgmax* previous_samples = nullptr;
  Matrix output;
  float scale = 1;
};

/// output[r] = input[rows[r]]. The matrices do not overlap.
struct GatherOp {
  Matrix input;
  const std::int32_t* rows = nullptr;
  Matrix output;
};

/// With angle = f32(positions[r] * frequencies[table_offsets[r] + i]):
/// output[r][2i] = scale * cos(angle), and output[r][2i + 1] = scale * sin(angle).
struct RopeCosSinOp {
  const std::int32_t* positions = nullptr;
  const std::int32_t* table_offsets = nullptr;
  const float* frequencies = nullptr;
  float scale = 1;
  Matrix output;  ///< f32 [rows, rotary size]
};

/// An attention temperature that depends on the query's position, as in Llama 4 and Ministral 3.
struct QueryScaling {
  float beta = 0;
  int interval = 1;

  /// Returns 1 + beta * ln(1 + ⌊position / interval⌋).
  constexpr float compute_factor(int position) const {
    const int interval_index = position / interval;
    return 1 + beta * std::log(1 + static_cast<float>(interval_index));
  }
};

/// queries[r] *= scaling.compute_factor(positions[r]).
struct ScaleQueriesOp {
  Matrix queries;
  const std::int32_t* positions = nullptr;
  QueryScaling scaling;
};

}  // namespace rankwise
