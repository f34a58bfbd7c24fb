#include "layers/mlp.hpp"

namespace rankwise {

RowOrder make_gate_up_order(Index intermediate_size) {
  return [=](Index row) { return row % intermediate_size * 2 + row / intermediate_size; };
}

GateUpProjection::GateUpProjection(WeightLoader& loader, const MlpSpec& spec)
    : intermediate_size_(spec.up.weight.segments.front().get_local_size(loader.get_rank().shard)),
      activation_(spec.activation),
      is_gated_(spec.is_gated()),
      projection_(loader, spec.up, is_gated_ ? make_gate_up_order(intermediate_size_) : std::identity{}) {}

void GateUpProjection::forward(const LinearInput& input, const Matrix& output) const {
  projection_.forward(input, ActivationEpilogue{activation_, is_gated_, output});
}

Mlp::Mlp(const BuildContext& context, const MlpSpec& spec)
    : gate_up_(context.loader, spec),
      down_(context.loader, spec.down),
      intermediate_(context.workspace.reserve_matrix("mlp.intermediate", gate_up_.get_intermediate_size())) {}

Partial Mlp::forward(const LinearInput& input, const Workspace& workspace) const {
  const Matrix intermediate = workspace.get_matrix(intermediate_, input.values.row_count);
  gate_up_.forward(input, intermediate);
  return down_.forward(intermediate, workspace.get_partial_buffer());
}

}  // namespace rankwise
