#pragma once

#include "layers/sublayer.hpp"

namespace rankwise {

/// One RoPE on the device. Instances with equal `Rope`s share their cosines and sines, so a step computes them once.
class RotaryEmbedding {
 public:
  RotaryEmbedding(const BuildContext& context, const Rope& rope);

  void compute_cos_sin(const StepInputs& step, const Workspace& workspace) const;
  Matrix get_cos_sin(const ForwardContext& context) const { return context.get_matrix(cos_sin_); }
  /// Returns this RoPE's frequencies, which `step.rope_tables` indexes.
  const float* get_frequencies(const StepInputs& step) const;

 private:
  Backend* backend_;
  float scale_;
  Index table_offset_;
  ScratchMatrix cos_sin_;
};

}  // namespace rankwise
