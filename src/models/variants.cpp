#include "models/variants.hpp"

#include <algorithm>

#include "layers/qkv_parallel_linear.hpp"

namespace rankwise {
namespace {

constexpr int kDefaultChunkSize = 256;
constexpr int kMaxChunkSize = 4096;
constexpr double kDefaultGateThreshold = 0.1;

bool has_cross_head_norm(const AttentionSpec& attention) {
  return attention.qk_norm && attention.qk_norm->is_cross_head();
}

/// Returns the name of a module that replaces the family's QKV projection.
std::string get_variant_module_name(Index layer, std::string_view name) {
  return fmt::format("attention.{}.{}", layer, name);
}

void regroup_kv_heads(const Config& variant, Index layer, Index hidden_size, AttentionSpec& attention) {
  const Heads original_heads = attention.heads.get_global_heads();
  if (has_cross_head_norm(attention)) {
    variant.throw_invalid_value("kind", "is not supported with a norm over all heads, as in OLMo 2");
  }
  attention.heads = {original_heads.query_count, variant.get_positive_int("kv_heads", original_heads.kv_count),
                     original_heads.key_size, original_heads.value_size};
  attention.qkv = make_separate_qkv({get_variant_module_name(layer, "q_proj"), get_variant_module_name(layer, "k_proj"),
                                     get_variant_module_name(layer, "v_proj")},
                                    attention.heads, hidden_size, {.has_bias = attention.qkv.bias.has_value()});
}

void factorize_kv(const Config& variant, Index layer, const ModelSpec& model, AttentionSpec& attention) {
  if (attention.rope.is_dynamic()) {
    variant.throw_invalid_value(
        "kind", "is not supported with dynamic RoPE scaling: the table of each cached key is not stored");
  }
  regroup_kv_heads(variant, layer, model.hidden_size, attention);
  const int latent_dim = variant.get_positive_int("kv_rank");
  const int truncate_from_position = variant.has("half_rank_from") ? variant.get_positive_int("half_rank_from") : 0;
  const int multiple = truncate_from_position > 0 ? 4 : 2;
  if (latent_dim % multiple != 0) {
    variant.throw_invalid_value("kv_rank", fmt::format("should be a multiple of {}", multiple));
  }

  const LinearStorage storage{.has_bias = attention.qkv.bias.has_value()};
  const auto make_projection = [&](std::string_view name, const ShardingSpec& sharding, Index input_size) {
    return make_column_parallel({{get_variant_module_name(layer, name), sharding.extent, sharding}}, input_size,
                                storage);
  };
  const auto [q, k, v] = make_qkv_shardings(attention.heads.get_global_heads());
  attention.qkv = make_projection("q_proj", q, model.hidden_size);
  attention.variant =
      LowRankSpec{latent_dim, truncate_from_position,
                  make_replicated_linear(get_variant_module_name(layer, "kv_down"), latent_dim, model.hidden_size, {}),
                  make_projection("k_proj", k, latent_dim), make_projection("v_proj", v, latent_dim)};
}

void linearize_attention(const Config& variant, AttentionSpec& attention) {
  if (attention.window > 0 || attention.alibi) {
    variant.throw_invalid_value("kind", "is incompatible with this model's sliding window or ALiBi");
  }
  const int chunk_size = variant.get_positive_int("chunk", kDefaultChunkSize);
  if (chunk_size > kMaxChunkSize) {
    variant.throw_invalid_value("chunk", fmt::format("exceeds the limit of {}", kMaxChunkSize));
  }
  attention.variant = LinearAttentionSpec{chunk_size};
}

void apply_variant(const Config& variant, ModelSpec& model) {
  if (variant.get_positive_int("version") > kVariantVersion) {
    variant.throw_invalid_value("version", "needs a newer rankwise");
  }
  const auto kind = variant.get<std::string>("kind");
  const auto reject_keys = [&](std::initializer_list<const char*> keys) {
    for (const char* key : keys) {
      if (variant.has(key)) variant.throw_invalid_value(key, fmt::format("does not apply to kind \"{}\"", kind));
    }
  };
  for (Index layer = 0; layer < std::ssize(model.layers); ++layer) {
    AttentionSpec& attention = model.layers[layer].attention;
    if (std::holds_alternative<MlaSpec>(attention.variant)) {
      variant.throw_invalid_value("kind", "is not supported with MLA");
    }
    if (attention.has_output_gate || (attention.qk_norm && attention.qk_norm->normalizes_values)) {
      variant.throw_invalid_value("kind", "is not supported with an attention output gate or a value norm");
    }
    if (attention.sinks && kind != "grouped")
      variant.throw_invalid_value("kind", "is not supported with attention sinks");
    if (kind == "grouped") {
      reject_keys({"kv_rank", "half_rank_from", "chunk"});
      regroup_kv_heads(variant, layer, model.hidden_size, attention);
    } else if (kind == "low_rank") {
      reject_keys({"chunk"});
      factorize_kv(variant, layer, model, attention);
    } else if (kind == "linear") {
      reject_keys({"kv_rank", "half_rank_from"});
      if (variant.has("kv_heads")) regroup_kv_heads(variant, layer, model.hidden_size, attention);
      linearize_attention(variant, attention);
    } else {
      variant.throw_invalid_value("kind", "is unknown; the kinds are grouped, low_rank and linear");
    }
  }
}

void apply_gates(const Config& config, ModelSpec& model) {
  const auto gates = config.get<std::vector<std::vector<double>>>("head_gates");
  const double threshold = config.get("head_gate_threshold", kDefaultGateThreshold);
  const Index head_count = model.get_heads().get_global_heads().query_count;
  const auto has_all_heads = [&](const std::vector<double>& layer) { return std::ssize(layer) == head_count; };
  if (gates.size() != model.layers.size() || !std::ranges::all_of(gates, has_all_heads)) {
    config.throw_invalid_value("head_gates",
                               fmt::format("should be {} lists of {} numbers", model.layers.size(), head_count));
  }
  for (auto layer = gates.begin(); DecoderLayerSpec& layer_spec : model.layers) {
    std::vector<Index> retained_heads;
    for (Index head = 0; const double gate : *layer++) {
      if (gate >= threshold) retained_heads.push_back(head);
      ++head;
    }
    if (std::ssize(retained_heads) == head_count) continue;
    if (has_cross_head_norm(layer_spec.attention)) {
      config.throw_invalid_value("head_gates", "prunes heads that a norm over all heads requires");
    }
    layer_spec.attention.retain_heads(retained_heads);
  }
}

}  // namespace

void apply_variants(const Config& config, ModelSpec& model) {
  const auto is_delta_net = [](const DecoderLayerSpec& layer) { return layer.attention.is_delta_net(); };
  for (const char* key : {kVariantSection, "head_gates"}) {
    if (config.has(key) && std::ranges::any_of(model.layers, is_delta_net)) {
      config.throw_invalid_value(key, "is not supported with Gated DeltaNet");
    }
  }
  if (config.has(kVariantSection)) apply_variant(config.get_section(kVariantSection), model);
  if (config.has("head_gates")) apply_gates(config, model);
}

void enable_sparse_attention(ModelSpec& model, Index token_budget) {
  require(token_budget >= Index{2} * kPageTokens,
          "--sparse-budget must be {} or more, since the first and the newest page of {} tokens are always read",
          2 * kPageTokens, kPageTokens);
  for (DecoderLayerSpec& layer_spec : model.layers) {
    require(!std::holds_alternative<LinearAttentionSpec>(layer_spec.attention.variant),
            "--sparse-budget needs softmax attention, but this model's is linear; remove the flag");
    if (layer_spec.attention.is_delta_net()) continue;
    layer_spec.attention.page_budget = static_cast<int>(token_budget / kPageTokens);
  }
}

std::optional<std::string_view> find_unsplittable_feature(const ModelSpec& model) {
  for (const DecoderLayerSpec& layer_spec : model.layers) {
    const AttentionSpec& attention = layer_spec.attention;
    if (std::holds_alternative<LinearAttentionSpec>(attention.variant)) return "linear attention";
    if (std::holds_alternative<LowRankSpec>(attention.variant)) return "low-rank attention";
    if (attention.page_budget > 0) return "sparse attention";
    if (attention.heads.has_pruned_heads()) return "pruned heads";
  }
  return std::nullopt;
}

void enable_sequence_split(ModelSpec& model) {
  if (const auto feature = find_unsplittable_feature(model)) {
    fail("--kv-split sequence does not support {}; use --kv-split heads", *feature);
  }
  for (DecoderLayerSpec& layer_spec : model.layers) layer_spec.attention.splits_sequence = true;
}

}  // namespace rankwise
