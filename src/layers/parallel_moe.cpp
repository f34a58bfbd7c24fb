#include "layers/parallel_moe.hpp"

namespace rankwise {

ParallelMoe::ParallelMoe(const BuildContext& context, const ParallelMoeSpec& spec)
    : rank_(&context.rank),
      router_norm_(context.loader, spec.router_norm),
      input_norm_(context.loader, spec.input_norm),
      output_norm_(context.loader, spec.output_norm),
      mlp_output_norm_(context.loader, spec.mlp_output_norm),
      sum_norm_(context.loader, spec.sum_norm),
      moe_(context, spec.moe),
      mlp_branch_(context.workspace.reserve_matrix("parallel_moe.mlp_branch", context.workspace.get_hidden_size())),
      router_input_(context.workspace.reserve_matrix("parallel_moe.router_input", context.workspace.get_hidden_size())),
      unused_sum_(context.workspace.reserve_matrix("parallel_moe.unused_sum", context.workspace.get_hidden_size())) {}

Reduced ParallelMoe::forward(const Matrix& state, const Reduced& mlp_output, const Workspace& workspace) const {
  const auto get_matrix = [&](const ScratchMatrix& matrix) { return workspace.get_matrix(matrix, state.row_count); };
  const auto make_norm_op = [&](const Matrix& input, const NormLayer& norm, const Matrix& output) {
    return AddNormOp{.update = input, .sum = get_matrix(unused_sum_), .norm = norm.get_norm(), .output = output};
  };
  Backend& backend = *rank_->backend;
  const Matrix values = mlp_output.get_values();  // Every all-reduce has this matrix.
  const Matrix router_input = get_matrix(router_input_);

  AddNormOp normalize_mlp_output = make_norm_op(values, mlp_output_norm_, get_matrix(mlp_branch_));
  normalize_mlp_output.update_bias = mlp_output.get_bias();
  backend.run(normalize_mlp_output);
  backend.run(make_norm_op(state, input_norm_, values));
  const Reduced update = rank_->communicator->all_reduce(
      moe_.forward({router_input, make_norm_op(state, router_norm_, router_input)}, values, workspace));
  backend.run(make_norm_op(values, output_norm_, values));
  AddNormOp add_branches = make_norm_op(values, sum_norm_, values);
  add_branches.residual = get_matrix(mlp_branch_);
  backend.run(add_branches);
  return update;
}

}  // namespace rankwise
