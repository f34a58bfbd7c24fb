#include "models/transformer.hpp"

#include <optional>
#include <ranges>

namespace rankwise {

Transformer::Transformer(const ModelSpec& spec, WeightLoader& loader)
    : rank_(loader.get_rank()),
      workspace_layout_(rank_.backend->get_activation_type(), spec.hidden_size),
      residual_buffers_{workspace_layout_.reserve_matrix("residual.0", spec.hidden_size),
                        workspace_layout_.reserve_matrix("residual.1", spec.hidden_size)},
      final_norm_(loader, spec.final_norm) {
  const RopeTables rope_tables = spec.get_rope_tables();
  const BuildContext context{rank_, loader, workspace_layout_, rope_tables};
  for (const Rope& rope : rope_tables.get_ropes()) ropes_.emplace_back(context, rope);

  // Matrices are allocated in order of use, so that a backend can prefetch the next. A tied table counts as the LM
  // head.
  if (spec.position_embedding) position_embedding_ = loader.load_matrix(*spec.position_embedding);
  const auto untied_table =
      spec.lm_head ? std::make_optional<VocabShard>(loader, spec.embedding, WeightUse::embedding) : std::nullopt;
  for (const DecoderLayerSpec& layer : spec.layers) layers_.emplace_back(context, layer);
  const VocabShard lm_head_table(loader, spec.lm_head.value_or(spec.embedding),
                                 spec.lm_head ? WeightUse::lm_head : WeightUse::tied_lm_head);
  embedding_ =
      std::make_unique<VocabParallelEmbedding>(context, untied_table.value_or(lm_head_table), spec.embedding_scale);
  lm_head_ = std::make_unique<ParallelLmHead>(context, lm_head_table, spec.logit_softcap);
}

Workspace Transformer::make_workspace(Index max_row_count, Index max_output_count, Index max_sequence_length) const {
  return {rank_, workspace_layout_, {max_row_count, max_output_count, max_sequence_length}};
}

LogitSlice Transformer::forward(const StepInputs& step, const Workspace& workspace) const {
  for (const RotaryEmbedding& rope : ropes_) rope.compute_cos_sin(step, workspace);

  ResidualStream x(*rank_.backend, {workspace.get_matrix(residual_buffers_[0], step.row_count),
                                    workspace.get_matrix(residual_buffers_[1], step.row_count)});
  if (position_embedding_) x.initialize_from(*position_embedding_, step.positions);
  x.add(rank_.communicator->all_reduce(embedding_->forward(step, workspace)));
  for (const auto& [layer, cache] : std::views::zip(layers_, step.caches)) {
    rank_.backend->emit_marker(Marker::layer_begin);
    layer.forward(x, {step, workspace, cache, &layer == &layers_.back()});
  }
  rank_.backend->emit_marker(Marker::layers_end);
  return lm_head_->forward(x.normalize(final_norm_), workspace);
}

}  // namespace rankwise
