#include "layers/mixers.hpp"

#include "core/error.hpp"

namespace rankwise {

OutputProjection::OutputProjection(const BuildContext& context, const LinearSpec& spec)
    : backend_(context.rank.backend.get()),
      projection_(context.loader, spec),
      input_(context.workspace.reserve_matrix("mixer.output", projection_.get_input_size())),
      selected_rows_(context.workspace.reserve_output_matrix("mixer.selected_rows", projection_.get_input_size())) {}

Partial OutputProjection::forward(const ForwardContext& context) const {
  const PartialBuffer& output = context.workspace.get_partial_buffer();
  if (!context.gathers_output_rows()) return projection_.forward(get_input(context), output);
  const Matrix selected_rows = context.workspace.get_matrix(selected_rows_, context.step.output_count);
  backend_->run(GatherOp{get_input(context), context.step.output_rows, selected_rows});
  return projection_.forward(selected_rows, output);
}

SelfAttention::SelfAttention(const BuildContext& context, const AttentionSpec& spec)
    : attention_(make_attention(context, spec)), output_(context, spec.output) {}

Partial SelfAttention::forward(const LinearInput& input, const ForwardContext& context) const {
  attention_->forward(input, context, output_.get_input(context));
  return output_.forward(context);
}

ParallelAttentionMlp::ParallelAttentionMlp(const BuildContext& context, const AttentionSpec& attention,
                                           const MlpSpec& mlp, const std::optional<NormSpec>& mlp_norm)
    : attention_(make_attention(context, attention)),
      mlp_norm_(mlp_norm.transform([&](const NormSpec& spec) { return NormLayer(context.loader, spec); })),
      gate_up_(context.loader, mlp),
      output_(context, concatenate_row_parallel(attention.output, mlp.down)),
      unused_sum_(context.workspace.reserve_matrix("mixer.unused_sum", context.workspace.get_hidden_size())) {}

Partial ParallelAttentionMlp::forward(const LinearInput& input, const ForwardContext& context) const {
  if (!input.prologue) fail("ParallelAttentionMlp: input has no prologue to read the residual stream from");
  const AddNormOp mlp_prologue{.update = input.prologue->sum,
                               .sum = context.get_matrix(unused_sum_),
                               .norm = mlp_norm_ ? mlp_norm_->get_norm() : input.prologue->norm,
                               .output = input.values};
  const Matrix activations = output_.get_input(context);
  const Index attention_width = activations.column_count - gate_up_.get_intermediate_size();
  attention_->forward(input, context, activations.slice_columns({0, attention_width}));
  gate_up_.forward({input.values, mlp_prologue},
                   activations.slice_columns({attention_width, activations.column_count}));
  return output_.forward(context);
}

}  // namespace rankwise
