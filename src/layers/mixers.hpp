#pragma once

#include <memory>
#include <optional>

#include "layers/attention/attention.hpp"
#include "layers/mlp.hpp"

namespace rankwise {

/// The row-parallel projection that ends a mixer, and the workspace for its input.
class OutputProjection {
 public:
  OutputProjection(const BuildContext& context, const LinearSpec& spec);

  /// Returns the matrix that the mixer fills before it calls `forward`.
  Matrix get_input(const ForwardContext& context) const { return context.get_matrix(input_); }
  /// Projects every row, or only the step's output rows if `context.gathers_output_rows()`.
  Partial forward(const ForwardContext& context) const;

 private:
  Backend* backend_;
  RowParallelLinear projection_;
  ScratchMatrix input_;
  ScratchMatrix selected_rows_;
};

/// Attention of any variant, followed by its output projection.
class SelfAttention final : public Mixer {
 public:
  SelfAttention(const BuildContext& context, const AttentionSpec& spec);

  Partial forward(const LinearInput& input, const ForwardContext& context) const override;

 private:
  std::unique_ptr<Attention> attention_;
  OutputProjection output_;
};

/// Computes attention(norm(x)) + mlp(norm(x)) for a layer with a parallel residual. The output and down projections
/// are one GEMM, whose input is [attention output|MLP activations], so the layer needs only one all-reduce.
class ParallelAttentionMlp final : public Mixer {
 public:
  /// Without `mlp_norm`, the MLP uses the same norm as attention.
  ParallelAttentionMlp(const BuildContext& context, const AttentionSpec& attention, const MlpSpec& mlp,
                       const std::optional<NormSpec>& mlp_norm);

  /// `input` must have a prologue, whose sum is x.
  Partial forward(const LinearInput& input, const ForwardContext& context) const override;

 private:
  std::unique_ptr<Attention> attention_;
  std::optional<NormLayer> mlp_norm_;
  GateUpProjection gate_up_;
  OutputProjection output_;
  ScratchMatrix unused_sum_;
};

}  // namespace rankwise
