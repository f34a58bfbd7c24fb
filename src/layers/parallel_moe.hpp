#pragma once

#include "layers/moe.hpp"
#include "layers/norm.hpp"

namespace rankwise {

/// Experts that run beside a layer's dense MLP, as in Gemma 4. With x the residual stream, the layer's update is
/// sum_norm(mlp_output_norm(MLP output) + output_norm(moe(input_norm(x)))), and the router reads router_norm(x).
struct ParallelMoeSpec {
  MoeSpec moe;
  NormSpec router_norm;
  NormSpec input_norm;
  NormSpec output_norm;
  NormSpec mlp_output_norm;
  NormSpec sum_norm;
};

/// Each branch is normalized before the two are added, so the experts need an all-reduce of their own.
class ParallelMoe {
 public:
  ParallelMoe(const BuildContext& context, const ParallelMoeSpec& spec);

  /// Returns the layer's update, which overwrites `mlp_output`. `state` is the residual stream.
  Reduced forward(const Matrix& state, const Reduced& mlp_output, const Workspace& workspace) const;

 private:
  const Rank* rank_;
  NormLayer router_norm_;
  NormLayer input_norm_;
  NormLayer output_norm_;
  NormLayer mlp_output_norm_;
  NormLayer sum_norm_;
  Moe moe_;
  ScratchMatrix mlp_branch_;
  ScratchMatrix router_input_;
  ScratchMatrix unused_sum_;
};

}  // namespace rankwise
