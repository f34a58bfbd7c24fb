#include "models/model_spec.hpp"

#include <algorithm>
#include <ranges>
#include <tuple>

#include "loader/shape_only.hpp"
#include "models/transformer.hpp"

namespace rankwise {
namespace {

/// Returns a layout whose tiled states have no pages yet.
KvCacheLayout make_incomplete_layout(const ModelSpec& model, Shard shard, DType type, Index max_draft_length) {
  std::vector<LayerCacheSpec> specs;
  specs.reserve(model.layers.size());
  for (const DecoderLayerSpec& layer : model.layers) {
    specs.push_back(layer.attention.get_cache_spec(shard, type, max_draft_length));
  }
  return KvCacheLayout(specs);
}

}  // namespace

std::vector<AttentionClass> ModelSpec::list_attention_classes() const {
  const auto get_signature = [](const AttentionSpec& attention) {
    const Heads& heads = attention.heads.get_global_heads();
    return std::tuple(attention.variant.index(), heads.query_count, heads.kv_count, heads.key_size, heads.value_size);
  };
  std::vector<AttentionClass> classes;
  for (const auto& [index, layer] : std::views::enumerate(layers)) {
    auto match = std::ranges::find(classes, get_signature(layer.attention),
                                   [&](const AttentionClass& other) { return get_signature(*other.attention); });
    if (match == classes.end()) match = classes.insert(match, {&layer.attention});
    match->layer_indices.push_back(index);
  }
  std::ranges::stable_partition(classes, [](const AttentionClass& other) { return !other.attention->is_delta_net(); });
  return classes;
}

const AttentionSpec& ModelSpec::get_common_attention() const {
  const std::vector<AttentionClass> classes = list_attention_classes();
  require(classes.size() == 1,
          "this command needs the same attention variant and heads in every layer, but layers 0 and {} differ",
          std::max(classes.front().layer_indices.front(), classes.back().layer_indices.front()));
  return layers.front().attention;
}

const HeadLayout& ModelSpec::get_heads() const { return list_attention_classes().front().attention->heads; }

RopeTables ModelSpec::get_rope_tables() const {
  const auto get_rope = [](const DecoderLayerSpec& layer) { return layer.attention.rope; };
  return RopeTables(layers | std::views::transform(get_rope) | std::ranges::to<std::vector>());
}

KvCacheLayout ModelSpec::get_cache_layout(Shard shard, DType type, Index max_draft_length) const {
  const auto make_layout = [&](int rank) {
    return make_incomplete_layout(*this, {rank, shard.size, shard.split}, type, max_draft_length);
  };
  KvCacheLayout layout = make_layout(shard.rank);
  if (!layout.groups.find_state_group()) return layout;
  layout.max_draft_length = max_draft_length;
  layout.assign_state_pages(std::views::iota(0, shard.size) | std::views::transform(make_layout) |
                            std::ranges::to<std::vector>());
  return layout;
}

std::unique_ptr<Checkpoint> ModelSpec::open_checkpoint(const std::filesystem::path& directory) {
  auto checkpoint = std::make_unique<Checkpoint>(directory, naming, quantization);
  for (DecoderLayerSpec& layer : layers) {
    if (!layer.moe || !layer.moe->make_alternative_expert) continue;
    if (checkpoint->has_tensor(layer.moe->make_alternative_expert(0).down.weight.segments.front().tensor)) {
      std::swap(layer.moe->make_expert, layer.moe->make_alternative_expert);
    }
  }
  return checkpoint;
}

std::vector<WeightSpec> ModelSpec::list_weights() const {
  // The layers' constructors are the only list of weights, so this builds the model without memory or values.
  const Rank rank = make_shape_only_rank({});
  const ShapeOnlyWeights source;
  WeightLoader loader(source, rank);
  const Transformer transformer(*this, loader);
  return loader.get_requested_specs();
}

Index ModelSpec::get_weight_bytes(std::span<const WeightClass> weights, Shard shard, DType type) const {
  Index bytes = 0;
  const ShapeOnlyWeights source(quantization);
  for (const auto& [weight, count] : weights) bytes += count * get_local_byte_count(source, weight, shard, type);
  return bytes;
}

double ModelSpec::get_kv_replication(int tp_size, TensorSplit split) const {
  const auto count_bytes = [&](Shard shard) { return make_incomplete_layout(*this, shard, dtype, 0).page_bytes; };
  Index total_bytes = 0;
  for (int rank = 0; rank < tp_size; ++rank) total_bytes += count_bytes({rank, tp_size, split});
  return total_bytes == 0 ? 1 : static_cast<double>(total_bytes) / static_cast<double>(count_bytes({}));
}

Index ModelSpec::get_kv_bytes_per_token(Shard shard, DType type) const {
  Index bytes = 0;
  for (const DecoderLayerSpec& layer : layers) {
    bytes += layer.attention.get_page_element_count(shard) * layer.attention.kv_format.get_stored_size(type) +
             layer.attention.get_key_bounds_bytes(shard, type);
  }
  return bytes / kPageTokens;
}

Index ModelSpec::get_state_bytes(Shard shard) const {
  Index bytes = 0;
  for (const DecoderLayerSpec& layer : layers) {
    if (!layer.attention.is_recurrent()) continue;
    const LayerCacheSpec cache = layer.attention.get_cache_spec(shard, DType::f32);
    bytes += cache.page_bytes + cache.state_tile_count * cache.state_tile_bytes;
  }
  return bytes;
}

Shard ModelSpec::find_largest_shard(int tp_size) const {
  const std::vector<WeightClass> weights = list_weight_classes(tp_size);
  std::vector<Index> bytes(tp_size);
  for (int rank = 0; rank < tp_size; ++rank) bytes[rank] = get_weight_bytes(weights, {rank, tp_size}, DType::f32);
  return {static_cast<int>(std::ranges::max_element(bytes) - bytes.begin()), tp_size};
}

}  // namespace rankwise
