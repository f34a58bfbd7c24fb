#pragma once

#include <array>
#include <memory>
#include <vector>

#include "layers/embedding.hpp"
#include "layers/rotary_embedding.hpp"
#include "models/model_spec.hpp"

namespace rankwise {

/// One rank's weights, and the forward pass of every family on every device.
class Transformer {
 public:
  Transformer(const ModelSpec& spec, WeightLoader& loader);

  Workspace make_workspace(Index max_row_count, Index max_output_count, Index max_sequence_length) const;
  /// Enqueues a step. Returns the logits of its output rows.
  LogitSlice forward(const StepInputs& step, const Workspace& workspace) const;

 private:
  const Rank& rank_;
  WorkspaceLayout workspace_layout_;
  std::array<ScratchMatrix, 2> residual_buffers_;
  std::vector<RotaryEmbedding> ropes_;  ///< One for each distinct RoPE of the layers.
  NormLayer final_norm_;
  std::unique_ptr<Weight> position_embedding_;
  std::unique_ptr<VocabParallelEmbedding> embedding_;
  std::vector<DecoderLayer> layers_;
  std::unique_ptr<ParallelLmHead> lm_head_;
};

}  // namespace rankwise
