#pragma once

#include "layers/sublayer.hpp"

namespace rankwise {

struct MlpSpec {
  LinearSpec up;  ///< One segment, or two if gated: the gate projection, then the up projection.
  LinearSpec down;
  Activation activation = Activation::silu;
  bool is_interleaved = false;  ///< `up` has one segment, in which gate and up outputs alternate. Only for experts.

  bool is_gated() const { return is_interleaved || up.weight.segments.size() == 2; }
};

/// Returns the order that interleaves gate and up rows, so that the epilogue reads adjacent values.
RowOrder make_gate_up_order(Index intermediate_size);

/// The column-parallel half of an MLP, with its activation.
class GateUpProjection {
 public:
  GateUpProjection(WeightLoader& loader, const MlpSpec& spec);

  /// Returns this rank's shard of the intermediate size, which is the width of `forward`'s `output`.
  Index get_intermediate_size() const { return intermediate_size_; }

  void forward(const LinearInput& input, const Matrix& output) const;

 private:
  Index intermediate_size_;
  Activation activation_;
  bool is_gated_;
  ColumnParallelLinear projection_;
};

class Mlp final : public FeedForward {
 public:
  Mlp(const BuildContext& context, const MlpSpec& spec);

  Partial forward(const LinearInput& input, const Workspace& workspace) const override;

 private:
  GateUpProjection gate_up_;
  RowParallelLinear down_;
  ScratchMatrix intermediate_;
};

}  // namespace rankwise
