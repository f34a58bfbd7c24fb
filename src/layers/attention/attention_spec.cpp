#include "layers/attention/attention_spec.hpp"

namespace rankwise {

void AttentionSpec::retain_heads(const std::vector<Index>& retained_heads) {
  heads.retain_query_heads(retained_heads);
  const auto prune_weight = [&](WeightSpec& weight) {
    for (TensorSegment& segment : weight.segments) {
      if (segment.sharding) segment.sharding->live_items = retained_heads;
    }
  };
  const auto prune_linear = [&](LinearSpec& linear) {
    prune_weight(linear.weight);
    if (linear.bias) prune_weight(*linear.bias);
  };
  prune_linear(qkv);
  prune_linear(output);
  if (sinks) prune_weight(*sinks);
  if (auto* low_rank = std::get_if<LowRankSpec>(&variant)) {
    prune_linear(low_rank->keys);
    prune_linear(low_rank->values);
  } else if (auto* mla = std::get_if<MlaSpec>(&variant)) {
    prune_weight(mla->keys);
    prune_weight(mla->values);
  }
}

LatentLayout AttentionSpec::get_latent_layout() const {
  if (const auto* low_rank = std::get_if<LowRankSpec>(&variant)) {
    return {low_rank->latent_dim, low_rank->truncate_from_position};
  }
  return {std::holds_alternative<MlaSpec>(variant) ? heads.get_global_heads().key_size : 0};
}

PagePartition AttentionSpec::get_page_partition(Shard shard) const {
  return splits_sequence && heads.replicates_kv_heads(shard) ? heads.split_pages(shard) : PagePartition{};
}

Index AttentionSpec::get_page_element_count(Shard shard) const {
  const Heads local_heads = heads.get_local_heads(shard);
  if (local_heads.kv_count == 0 || is_recurrent()) return 0;
  const Index latent_dim = get_latent_layout().latent_dim;
  const Index block_size = kPageTokens * (latent_dim > 0 ? latent_dim : local_heads.key_size + local_heads.value_size);
  const PagePartition partition = get_page_partition(shard);
  if (partition.is_split) return block_size * (partition.end - partition.begin) / kPageClassCount;
  return block_size * (latent_dim > 0 ? 1 : local_heads.kv_count);
}

LayerCacheSpec AttentionSpec::get_cache_spec(Shard shard, DType type, Index max_draft_length) const {
  if (const auto* delta_net = std::get_if<GatedDeltaNetSpec>(&variant)) {
    const DeltaNetShape shape{heads.get_local_heads(shard), delta_net->kernel_size};
    return {.tables = {{.is_recurrent = true, .state_page_count = 1}},
            .state_tile_count = shape.get_tile_count(static_cast<int>(max_draft_length)),
            .state_tile_bytes = shape.get_tile_size() * get_element_size(DType::f32)};
  }
  if (std::holds_alternative<LinearAttentionSpec>(variant)) {
    return {{{.is_recurrent = true}}, heads.get_local_heads(shard).get_state_size() * get_element_size(DType::f32)};
  }
  std::vector<KvCacheSpec> tables{{.window = window}};
  // A second table holds the second half of each latent, for as long as queries read it.
  if (const Index position = get_latent_layout().truncate_from_position; position > 0) {
    tables.push_back({.window = window, .expiry_position = position});
  }
  const Index page_bytes = get_page_element_count(shard) / std::ssize(tables) * kv_format.get_stored_size(type);
  return {tables, page_bytes, get_key_bounds_bytes(shard, type), get_page_partition(shard)};
}

Index AttentionSpec::get_key_bounds_bytes(Shard shard, DType type) const {
  if (page_budget == 0) return 0;
  return heads.get_kv_range(shard).size() * 2 * heads.get_global_heads().get_key_bound_size() * get_element_size(type);
}

}  // namespace rankwise
