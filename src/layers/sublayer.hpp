#pragma once

// The two sublayers of a decoder layer. A sublayer's constructor loads its weights in order of use, and reserves its
// workspace. Its `forward` only enqueues work, and returns this rank's partial sum of the output.

#include "layers/linear.hpp"
#include "layers/rope.hpp"
#include "layers/step_inputs.hpp"
#include "layers/workspace.hpp"

namespace rankwise {

/// What a layer's constructor needs apart from its spec.
struct BuildContext {
  const Rank& rank;
  WeightLoader& loader;
  WorkspaceLayout& workspace;
  const RopeTables& rope_tables;
};

/// One decoder layer's view of a step.
struct ForwardContext {
  const StepInputs& step;
  const Workspace& workspace;
  const KvCacheView& cache;
  bool is_last_layer = false;

  /// Returns true if the mixer outputs only `step.output_rows`: after the last mixer, no other row affects the logits.
  bool gathers_output_rows() const { return is_last_layer && step.output_count != step.row_count; }
  /// Returns `matrix` with one row for each row of the step.
  Matrix get_matrix(const ScratchMatrix& matrix) const { return workspace.get_matrix(matrix, step.row_count); }
};

/// Combines information across the tokens of a sequence, and updates the layer's cache.
class Mixer {
 public:
  Mixer() = default;
  Mixer(const Mixer&) = delete;
  Mixer& operator=(const Mixer&) = delete;
  virtual ~Mixer() = default;

  /// The result has the step's rows, or only its output rows if `context.gathers_output_rows()`.
  virtual Partial forward(const LinearInput& input, const ForwardContext& context) const = 0;
};

/// Transforms each token independently.
class FeedForward {
 public:
  FeedForward() = default;
  FeedForward(const FeedForward&) = delete;
  FeedForward& operator=(const FeedForward&) = delete;
  virtual ~FeedForward() = default;

  virtual Partial forward(const LinearInput& input, const Workspace& workspace) const = 0;
};

}  // namespace rankwise
