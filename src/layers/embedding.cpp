#include "layers/embedding.hpp"

#include <utility>

namespace rankwise {
namespace {

float round_to_dtype(float value, DType type) {
  float storage = 0;
  convert_elements(&value, DType::f32, &storage, type, 1);
  convert_elements(&storage, type, &value, DType::f32, 1);
  return value;
}

}  // namespace

WeightSpec make_vocab_parallel(const std::string& module, Index vocab_size, Index hidden_size) {
  return make_column_parallel({{module, vocab_size, make_block_partition(vocab_size)}}, hidden_size, {}).weight;
}

VocabShard::VocabShard(WeightLoader& loader, WeightSpec spec, WeightUse use)
    : first_token(static_cast<Token>(spec.segments.front().get_local_range(loader.get_rank().shard).begin)) {
  spec.use = use;
  weight = loader.load_matrix(spec);
}

VocabParallelEmbedding::VocabParallelEmbedding(const BuildContext& context, VocabShard table, float scale)
    : backend_(context.rank.backend.get()),
      table_(std::move(table)),
      scale_(round_to_dtype(scale, backend_->get_dtype())) {}

Partial VocabParallelEmbedding::forward(const StepInputs& step, const Workspace& workspace) const {
  const Matrix output = workspace.get_partial_buffer().get_rows(step.row_count);
  backend_->run(EmbedOp{table_.weight.get(), table_.first_token, step.tokens, step.previous_samples, output, scale_});
  return Partial(output);
}

ParallelLmHead::ParallelLmHead(const BuildContext& context, VocabShard table, float softcap)
    : backend_(context.rank.backend.get()),
      table_(std::move(table)),
      softcap_(softcap),
      logits_(context.workspace.reserve_output_matrix("logits", table_.weight->get_row_count(), DType::f32)) {}

LogitSlice ParallelLmHead::forward(const LinearInput& input, const Workspace& workspace) const {
  const Matrix logits = workspace.get_matrix(logits_, input.values.row_count);
  backend_->run(LinearOp{input.prologue, input.values, table_.weight.get(), nullptr, StoreEpilogue{logits}});
  if (softcap_ > 0) backend_->run(SoftcapOp{logits, softcap_});
  return {logits, table_.first_token};
}

}  // namespace rankwise
