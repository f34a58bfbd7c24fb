#include "layers/attention/attention.hpp"
#include "layers/attention/paged_attention.hpp"
#include "layers/qkv_parallel_linear.hpp"
#include "layers/rotary_embedding.hpp"

namespace rankwise {
namespace {

/// Returns the order that moves each head's RoPE part from its end to its start, with RoPE pairs adjacent.
RowOrder make_rope_first_order(int head_size, int rotary_size, bool interleaved) {
  const RowOrder pair_order =
      make_rope_pair_order({.query_count = 1, .key_size = head_size}, interleaved ? 0 : rotary_size);
  return [=](Index row) { return row - row % head_size + pair_order((row + rotary_size) % head_size); };
}

/// Returns an epilogue that applies RoPE to the start of each head, and writes no cache.
RopeCacheEpilogue make_rope_epilogue(const Matrix& cos_sin, const std::int32_t* slots, int head_size,
                                     const Matrix& output) {
  const Heads heads{.query_count = static_cast<int>(output.column_count / head_size), .key_size = head_size};
  return {cos_sin, slots, {.heads = heads}, output};
}

/// A replicated down-projection, and the norm of its latent.
struct DownProjection {
  DownProjection(const BuildContext& context, const MlaSpec::DownProjection& spec, std::string_view output_name,
                 const RowOrder& order)
      : projection(context.loader, spec.projection, order),
        norm(context.loader, spec.norm),
        output(context.workspace.reserve_matrix(output_name, spec.projection.weight.segments.front().shape.front())),
        unused_sum(
            context.workspace.reserve_matrix("mla.unused_sum", spec.norm.weight.segments.front().shape.front())) {}

  /// Returns the operation that normalizes the latent, which is the end of `output`, in place.
  AddNormOp make_norm_op(const ForwardContext& context) const {
    const Matrix latent =
        context.get_matrix(output).slice_columns({output.column_count - unused_sum.column_count, output.column_count});
    return {.update = latent, .sum = context.get_matrix(unused_sum), .norm = norm.get_norm(), .output = latent};
  }

  ColumnParallelLinear projection;
  NormLayer norm;
  ScratchMatrix output;
  ScratchMatrix unused_sum;
};

/// A head's key is its block of `MlaSpec::keys` times the latent, so that block is absorbed into the query. Likewise,
/// its block of `MlaSpec::values` is applied to the weighted sum of latents. Keys and values are never materialized.
class MlaAttention final : public Attention {
 public:
  MlaAttention(const BuildContext& context, const AttentionSpec& spec, const MlaSpec& mla)
      : backend_(*context.rank.backend),
        heads_(spec.heads.get_local_heads(context.rank.shard)),
        rotary_size_(spec.rope.get_rotary_size()),
        query_size_(rotary_size_ + mla.qk_nope_head_dim),
        rope_(context, spec.rope),
        kv_down_(context, mla.latent, "mla.key", make_rope_first_order(heads_.key_size, rotary_size_, mla.interleaved)),
        query_down_(mla.query.transform([&](const MlaSpec::DownProjection& down) {
          return DownProjection(context, down, "mla.query_latent", std::identity{});
        })),
        query_projection_(context.loader, spec.qkv, make_rope_first_order(query_size_, rotary_size_, mla.interleaved)),
        key_weight_(context.loader.load_matrix(mla.keys)),
        value_weight_(context.loader.load_matrix(mla.values)),
        paged_attention_(context, spec),
        queries_(context.workspace.reserve_matrix("attention.queries", Index{heads_.query_count} * query_size_)),
        absorbed_queries_(context.workspace.reserve_matrix("mla.absorbed_queries", heads_.get_query_columns().size())),
        latent_output_(context.workspace.reserve_matrix("mla.latent_output", heads_.get_output_width())) {}

  void forward(const LinearInput& input, const ForwardContext& context, const Matrix& output) const override {
    const LinearInput x = input.materialize(backend_);
    const Matrix absorbed_queries = context.get_matrix(absorbed_queries_);
    const Matrix latent_output = context.get_matrix(latent_output_);
    if (heads_.query_count > 0) {
      cache_latents(x, context);
      compute_absorbed_queries(x, context, absorbed_queries);
    }
    paged_attention_.forward(absorbed_queries, MlaCache{}, context, latent_output);
    if (heads_.query_count == 0) return;
    backend_.run(HeadGemmOp{latent_output, value_weight_.get(), heads_.query_count, false, 0, output});
  }

 private:
  void cache_latents(const LinearInput& x, const ForwardContext& context) const {
    const Matrix key = context.get_matrix(kv_down_.output);
    kv_down_.projection.forward(
        x, make_rope_epilogue(rope_.get_cos_sin(context), context.cache.slots, heads_.key_size, key));
    backend_.run(kv_down_.make_norm_op(context));
    backend_.run(CacheLatentsOp{key, paged_attention_.get_cache(context), context.cache.batch, {heads_.key_size}});
  }

  void compute_absorbed_queries(LinearInput x, const ForwardContext& context, const Matrix& output) const {
    if (query_down_) {
      const Matrix latent = context.get_matrix(query_down_->output);
      query_down_->projection.forward(x, StoreEpilogue{latent});
      x = {latent, query_down_->make_norm_op(context)};
    }
    const Matrix queries = context.get_matrix(queries_);
    query_projection_.forward(
        x, make_rope_epilogue(rope_.get_cos_sin(context), context.cache.slots, query_size_, queries));
    backend_.run(HeadGemmOp{queries, key_weight_.get(), heads_.query_count, true, rotary_size_, output});
  }

  Backend& backend_;
  Heads heads_;
  int rotary_size_;
  int query_size_;
  RotaryEmbedding rope_;
  DownProjection kv_down_;
  std::optional<DownProjection> query_down_;
  ColumnParallelLinear query_projection_;
  std::unique_ptr<Weight> key_weight_;
  std::unique_ptr<Weight> value_weight_;
  PagedAttention paged_attention_;
  ScratchMatrix queries_;
  ScratchMatrix absorbed_queries_;
  ScratchMatrix latent_output_;
};

}  // namespace

std::unique_ptr<Attention> make_attention(const BuildContext& context, const AttentionSpec& spec, const MlaSpec& mla) {
  return std::make_unique<MlaAttention>(context, spec, mla);
}

}  // namespace rankwise
