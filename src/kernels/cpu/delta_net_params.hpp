#pragma once

// The operands of the inner loops of Gated DeltaNet. All widths are multiples of `kStateTileColumns`.

#include "kernels/cpu/panels.hpp"
#include "kernels/ops/delta_net.hpp"

namespace rankwise::cpu {

/// The maximum number of tokens in one state update of the chunked algorithm.
inline constexpr Index kDeltaChunkRows = 16;

/// output = silu(convolution of `inputs`) for one head, padded with zeros.
struct ConvolutionParams {
  Matrix inputs;   ///< [rows + kernel size - 1, head size], padded.
  Matrix weights;  ///< [kernel size, head size]
  float norm = 0;  ///< If positive, each output row is scaled to this L2 norm.
  Matrix output;
};

/// One token's update of one tile of a head's state.
struct DeltaStepParams {
  Index key_size = 0;
  const float* query = nullptr;
  const float* key = nullptr;
  const float* value = nullptr;
  float decay = 0;
  float beta = 0;
  Strided<const float> source;
  Strided<float> target;  ///< It may be `source`.
  float* output = nullptr;
};

/// The part of a chunk's update that is not a GEMM. S is the state before the chunk.
struct DeltaChunkParams {
  Matrix values;
  Strided<const float> log_decays;  ///< One column, as is the next.
  Strided<const float> betas;
  Matrix key_products;    ///< K Kᵀ
  Matrix query_products;  ///< Q Kᵀ
  Matrix updates;         ///< K S on entry. On exit, U such that the state after the chunk is `state` + Kᵀ U.
  Matrix outputs;         ///< Q S on entry, and the chunk's outputs on exit.
  Matrix state;           ///< S on entry, and S times the chunk's decay on exit.
};

struct DeltaNetKernels {
  void (*convolve)(const ConvolutionParams& params);
  void (*update_tile)(const DeltaStepParams& params);
  void (*solve_chunk)(const DeltaChunkParams& params);
  /// output = rms_norm(values) * silu(gates), for one head of `op`.
  void (*normalize_head)(const GatedDeltaNetOp& op, const float* values, const float* gates, float* output);
};

}  // namespace rankwise::cpu
