#include "layers/attention/attention.hpp"
#include "layers/attention/paged_attention.hpp"
#include "layers/attention/qkv_projection.hpp"

namespace rankwise {
namespace {

RowOrder make_key_order(const BuildContext& context, const AttentionSpec& spec) {
  return make_rope_pair_order(spec.heads.get_local_heads(context.rank.shard), spec.rope.get_rotary_size());
}

/// Every rank caches the complete latent. The attention kernel up-projects it to the local heads' keys and values.
class LowRankAttention final : public Attention {
 public:
  LowRankAttention(const BuildContext& context, const AttentionSpec& spec, const LowRankSpec& low_rank)
      : backend_(*context.rank.backend),
        query_projection_(context, spec),
        down_projection_(context.loader, low_rank.down),
        key_weight_(context.loader.load_matrix(low_rank.keys.weight, make_key_order(context, spec))),
        value_weight_(context.loader.load_matrix(low_rank.values.weight)),
        key_bias_(context.loader.load_vector(low_rank.keys.bias, make_key_order(context, spec))),
        value_bias_(context.loader.load_vector(low_rank.values.bias)),
        paged_attention_(context, spec),
        queries_(context.workspace.reserve_matrix("attention.queries",
                                                  query_projection_.get_heads().get_query_columns().size())),
        latent_(context.workspace.reserve_matrix("attention.latent", low_rank.latent_dim)) {
    const std::optional<QkNorm>& norm = query_projection_.get_norm();
    mode_ = {spec.get_latent_layout(),
             {.key_weight = key_weight_.get(),
              .value_weight = value_weight_.get(),
              .key_bias = get_data<float>(key_bias_),
              .value_bias = get_data<float>(value_bias_),
              .key_norm = norm ? norm->get_key_weight() : nullptr,
              .epsilon = spec.qk_norm ? spec.qk_norm->epsilon : 0,
              .rotary_size = spec.rope.get_rotary_size(),
              .rope_scale = static_cast<float>(spec.rope.scale)}};
  }

  void forward(const LinearInput& input, const ForwardContext& context, const Matrix& output) const override {
    const LinearInput x = input.materialize(backend_);
    const Matrix queries = context.get_matrix(queries_);
    if (queries.column_count > 0) {
      const Matrix latent = context.get_matrix(latent_);
      query_projection_.forward(x, context, queries);
      down_projection_.forward(x, StoreEpilogue{latent});
      backend_.run(CacheLatentsOp{latent, paged_attention_.get_cache(context), context.cache.batch, mode_.layout});
    }
    LowRankCache mode = mode_;
    mode.up_projection.table_offsets = context.step.rope_tables;
    mode.up_projection.frequencies = query_projection_.get_rope().get_frequencies(context.step);
    paged_attention_.forward(queries, mode, context, output);
  }

 private:
  Backend& backend_;
  QkvProjection query_projection_;
  ColumnParallelLinear down_projection_;
  std::unique_ptr<Weight> key_weight_;
  std::unique_ptr<Weight> value_weight_;
  Buffer key_bias_;
  Buffer value_bias_;
  PagedAttention paged_attention_;
  ScratchMatrix queries_;
  ScratchMatrix latent_;
  LowRankCache mode_;  ///< Without the step's RoPE tables.
};

}  // namespace

std::unique_ptr<Attention> make_attention(const BuildContext& context, const AttentionSpec& spec,
                                          const LowRankSpec& low_rank) {
  return std::make_unique<LowRankAttention>(context, spec, low_rank);
}

}  // namespace rankwise
