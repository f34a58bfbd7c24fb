#include "layers/attention/qkv_projection.hpp"

namespace rankwise {

QkvProjection::QkvProjection(const BuildContext& context, const AttentionSpec& spec)
    : backend_(context.rank.backend.get()),
      projection_(context.loader, spec.qkv, spec.heads, spec.rope.get_rotary_size()),
      heads_(projection_.get_heads()),
      partition_(spec.get_page_partition(context.rank.shard)),
      kv_format_(spec.kv_format),
      rope_(context, spec.rope),
      query_scaling_(spec.query_scaling) {
  if (std::holds_alternative<LowRankSpec>(spec.variant)) {
    heads_ = {.query_count = heads_.query_count, .key_size = heads_.key_size};
  }
  if (!spec.qk_norm) return;
  norm_.emplace(context, *spec.qk_norm, spec.heads, spec.rope.get_rotary_size());
  if (spec.has_output_gate) gate_width_ = heads_.get_output_width();
  unnormalized_ =
      context.workspace.reserve_matrix("attention.unnormalized", heads_.get_value_columns().end + gate_width_);
}

void QkvProjection::forward(const LinearInput& input, const ForwardContext& context, const Matrix& output) const {
  const KvCache cache{context.cache.data, context.cache.page_count, heads_, partition_, kv_format_};
  const RopeCacheEpilogue epilogue{rope_.get_cos_sin(context), context.cache.slots, cache, output};
  if (norm_) {
    const Matrix unnormalized = context.get_matrix(unnormalized_);
    projection_.forward(input, StoreEpilogue{unnormalized});
    norm_->forward(unnormalized.slice_columns({0, heads_.get_value_columns().end}), context, epilogue);
  } else {
    projection_.forward(input, epilogue);
  }
  if (!query_scaling_) return;
  backend_->run(
      ScaleQueriesOp{output.slice_columns(heads_.get_query_columns()), context.step.positions, *query_scaling_});
}

void QkvProjection::apply_output_gate(const ForwardContext& context, const Matrix& attention_output) const {
  if (gate_width_ == 0) return;
  const Range gate_columns = Range{0, gate_width_}.shift_by(heads_.get_value_columns().end);
  backend_->run(SigmoidGateOp{context.get_matrix(unnormalized_).slice_columns(gate_columns), attention_output});
}

}  // namespace rankwise
