#include "layers/gqa_layer.hpp"

#include <cmath>

#include "core/error.hpp"
#include "kernels/transfer.hpp"

namespace rankwise {

GqaLayer::GqaLayer(const Rank& rank, const GqaConfig& config, const WeightSource& weights)
    : GqaLayer(WeightLoader(weights, rank), config,
               {config.heads, config.kv_heads, config.key_size, config.value_size}) {}

GqaLayer::GqaLayer(WeightLoader&& loader, const GqaConfig& config, const HeadLayout& heads)
    : rank_(loader.get_rank()),
      hidden_size_(config.hidden),
      heads_(heads),
      qkv_(loader, make_fused_qkv(config.qkv_module, heads, hidden_size_, {}), heads),
      output_(loader, make_attention_output(config.output_module, heads, hidden_size_, {})) {
  require(!rank_.backend->is_exact(), "GqaLayer does not support exact mode; start its rank with exact=false");
}

std::vector<float> GqaLayer::operator()(const Sequences& x, const GqaMask& mask) const {
  const OwnedMatrix qkv = project_qkv(x);
  return compute_attention(qkv.view, qkv.view, x.batch, mask);
}

std::vector<float> GqaLayer::operator()(const Sequences& x, const Sequences& context, const GqaMask& mask) const {
  require(x.batch == context.batch, "GqaLayer: x.batch={} differs from context.batch={}", x.batch, context.batch);
  return compute_attention(project_qkv(x).view, project_qkv(context).view, x.batch, mask);
}

OwnedMatrix GqaLayer::project_qkv(const Sequences& input) const {
  const Index row_count = input.batch * input.length;
  require(input.batch > 0 && input.length > 0 && std::ssize(input.values) == row_count * hidden_size_,
          "GqaLayer: got {} values for an input of shape [{}, {}, {}], which must be non-empty", input.values.size(),
          input.batch, input.length, hidden_size_);
  Backend& backend = *rank_.backend;
  const OwnedMatrix x = backend.make_matrix(row_count, hidden_size_);
  upload_matrix(backend, input.values, x.view);
  OwnedMatrix qkv = backend.make_matrix(row_count, qkv_.get_heads().get_value_columns().end);
  qkv_.forward({x.view}, StoreEpilogue{qkv.view});
  backend.synchronize();
  return qkv;
}

std::vector<float> GqaLayer::compute_attention(const Matrix& query_qkv, const Matrix& context_qkv, Index batch_size,
                                               const GqaMask& mask) const {
  const Index plane_size = query_qkv.row_count / batch_size * (context_qkv.row_count / batch_size);
  const Index global_head_count = heads_.get_global_heads().query_count;
  const Index plane_count = std::ssize(mask.scores) / plane_size;
  require(std::ssize(mask.scores) % plane_size == 0 &&
              (plane_count <= 1 || plane_count == batch_size || plane_count == batch_size * global_head_count),
          "GqaLayer: a mask of {} values is not [S, T], [B, S, T] or [B, h, S, T] for B = {}, h = {}, S = {}, T = {}",
          mask.scores.size(), batch_size, global_head_count, query_qkv.row_count / batch_size,
          context_qkv.row_count / batch_size);

  Backend& backend = *rank_.backend;
  const Buffer mask_memory = backend.upload(mask.scores);
  ScoreMask scores;
  if (plane_count > 0) {
    scores.sequence_stride = plane_count == 1 ? 0 : plane_count / batch_size * plane_size;
    scores.head_stride = plane_count > batch_size ? plane_size : 0;
    scores.data = get_data<float>(mask_memory) + heads_.get_query_range(rank_.shard).begin * scores.head_stride;
  }

  const Heads& heads = qkv_.get_heads();
  const OwnedMatrix attention_output = backend.make_matrix(query_qkv.row_count, heads.get_output_width());
  const PartialBuffer output(rank_, query_qkv.row_count, hidden_size_);
  backend.run(DenseAttentionOp{.queries = query_qkv.slice_columns(heads.get_query_columns()),
                               .keys = context_qkv.slice_columns(heads.get_key_columns()),
                               .values = context_qkv.slice_columns(heads.get_value_columns()),
                               .heads = heads,
                               .sequence_count = batch_size,
                               .scale = 1 / std::sqrt(static_cast<float>(heads.key_size)),
                               .causal = mask.causal,
                               .mask = scores,
                               .output = attention_output.view});
  return download_matrix(backend,
                         rank_.communicator->all_reduce(output_.forward(attention_output.view, output)).get_values());
}

}  // namespace rankwise
