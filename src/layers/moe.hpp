#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "layers/mlp.hpp"

namespace rankwise {

struct MoeSpec {
  LinearSpec router;  ///< Replicated.
  std::optional<WeightSpec> correction_bias;
  RoutingRule routing;
  int expert_count = 0;  ///< Of routed experts.
  /// Returns a routed expert. All experts are gated, and have the same activation. Its spec has no bias.
  std::function<MlpSpec(int expert_id)> make_expert;
  /// Optional: the same expert in other tensors, for a family whose config does not say which ones are stored.
  std::function<MlpSpec(int expert_id)> make_alternative_expert;
  std::optional<MlpSpec> shared_expert;  ///< Every token uses it, with weight 1 unless it has a gate.
  int layer_index = 0;                   ///< Continues the rotation of the previous layers.
  /// Replicated [1, hidden size]. The shared expert's weight is the sigmoid of its product with the input.
  std::optional<WeightSpec> shared_expert_gate;
  std::optional<WeightSpec> expert_scales;  ///< [experts]: a factor of each routed expert's weight.
  SwigluParams swiglu;
  std::optional<WeightSpec> gate_up_biases;  ///< Replicated [experts, 2 * intermediate size], gate and up interleaved.
  std::optional<WeightSpec> down_biases;     ///< Replicated [experts, hidden size].
};

/// A mixture of experts. Every rank computes the same routes, and has a shard of each expert's intermediate blocks, so
/// no token moves between ranks. The partition rotates by one rank from each expert to the next, which keeps the
/// ranks' totals even when tp_size does not divide the block count.
class Moe final : public FeedForward {
 public:
  Moe(const BuildContext& context, const MoeSpec& spec);

  Partial forward(const LinearInput& input, const Workspace& workspace) const override;
  /// For a router that has an input of its own.
  Partial forward(const LinearInput& router_input, const Matrix& expert_input, const Workspace& workspace) const;

 private:
  /// Returns this rank's range of the expert's intermediate dimension.
  Range load_expert(WeightLoader& loader, MlpSpec spec, int rotation);

  Backend* backend_;
  ColumnParallelLinear router_;
  Buffer correction_bias_;
  Buffer expert_scales_;
  Buffer gate_up_biases_;
  Buffer down_biases_;
  RoutingRule routing_;
  bool has_shared_expert_;
  bool has_shared_gate_;
  int slot_count_;
  Activation activation_ = Activation::silu;
  SwigluParams swiglu_;
  std::vector<std::unique_ptr<Weight>> weights_;
  std::vector<Expert> experts_;
  Buffer expert_table_;
  ScratchMatrix logits_;
  BufferId expert_ids_{};
  BufferId route_weights_{};
  ScratchMatrix intermediate_;    ///< One row for each assignment.
  ScratchMatrix expert_outputs_;  ///< Likewise.
};

}  // namespace rankwise
