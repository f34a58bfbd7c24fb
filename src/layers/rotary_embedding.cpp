#include "layers/rotary_embedding.hpp"

#include <fmt/format.h>

namespace rankwise {

RotaryEmbedding::RotaryEmbedding(const BuildContext& context, const Rope& rope)
    : backend_(context.rank.backend.get()),
      scale_(static_cast<float>(rope.scale)),
      table_offset_(context.rope_tables.get_offset(rope)),
      cos_sin_(context.workspace.reserve_matrix(fmt::format("rope.cos_sin.{}", table_offset_), rope.get_rotary_size(),
                                                DType::f32)) {}

void RotaryEmbedding::compute_cos_sin(const StepInputs& step, const Workspace& workspace) const {
  backend_->run(RopeCosSinOp{step.positions, step.rope_tables, get_frequencies(step), scale_,
                             workspace.get_matrix(cos_sin_, step.row_count)});
}

const float* RotaryEmbedding::get_frequencies(const StepInputs& step) const {
  // A dry run has no tables.
  return step.rope_frequencies == nullptr ? nullptr : step.rope_frequencies + table_offset_;
}

}  // namespace rankwise
