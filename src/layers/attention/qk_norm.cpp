#include "layers/attention/qk_norm.hpp"

#include "layers/norm.hpp"
#include "layers/qkv_parallel_linear.hpp"

namespace rankwise {

QkNormSpec make_per_head_qk_norm(const std::string& prefix, const HeadLayout& heads, double epsilon) {
  const Shape shape{heads.get_global_heads().key_size};
  return {{{TensorSegment{prefix + "q_norm.weight", shape}, TensorSegment{prefix + "k_norm.weight", shape}}},
          static_cast<float>(epsilon)};
}

QkNormSpec make_cross_head_qk_norm(const std::string& prefix, const HeadLayout& heads, double epsilon) {
  const auto [q, k, v] = make_qkv_shardings(heads.get_global_heads());
  return {{{TensorSegment{prefix + "q_norm.weight", {q.extent}, q},
            TensorSegment{prefix + "k_norm.weight", {k.extent}, k}}},
          static_cast<float>(epsilon)};
}

QkNorm::QkNorm(const BuildContext& context, const QkNormSpec& spec, const HeadLayout& heads, int rotary_size)
    : rank_(&context.rank),
      heads_(heads),
      epsilon_(spec.epsilon),
      normalizes_values_(spec.normalizes_values),
      weight_(context.loader.load_vector(spec.weight, make_rope_pair_order(heads.get_global_heads(), rotary_size),
                                         make_offset_transform(spec.weight_offset))) {
  if (!spec.is_cross_head()) return;
  const Index head_count = heads.get_global_heads().query_count + heads.get_global_heads().kv_count;
  mean_squares_ = context.workspace.reserve_matrix("attention.mean_squares", head_count, DType::f32);
}

void QkNorm::forward(const Matrix& qkv, const ForwardContext& context, const RopeCacheEpilogue& epilogue) const {
  QkNormOp op{.qkv = qkv,
              .epsilon = epsilon_,
              .weight = get_data<float>(weight_),
              .epilogue = epilogue,
              .normalizes_values = normalizes_values_};
  if (mean_squares_) {
    op.mean_squares = reduce_mean_squares(qkv, epilogue.cache.heads, context.get_matrix(*mean_squares_));
  }
  rank_->backend->run(op);
}

Matrix QkNorm::reduce_mean_squares(const Matrix& qkv, const Heads& local_heads, const Matrix& output) const {
  // A replicated KV head is counted only by the rank that owns its first query head.
  const Index replicated_count = local_heads.group_offset > 0 ? 1 : 0;
  const Range key_columns = local_heads.get_key_columns();
  const Heads& global_heads = heads_.get_global_heads();
  const MeanSquaresOp::Part queries{local_heads.get_query_columns(), heads_.get_query_range(rank_->shard).begin,
                                    global_heads.query_count};
  const MeanSquaresOp::Part keys{key_columns.shift_by(replicated_count * local_heads.key_size).intersect(key_columns),
                                 heads_.get_kv_range(rank_->shard).begin + replicated_count, global_heads.kv_count};
  rank_->backend->run(MeanSquaresOp{qkv, global_heads.key_size, queries, keys, output});
  return rank_->communicator->all_reduce(Partial(output)).get_values();
}

}  // namespace rankwise
