#include <algorithm>
#include <cmath>

#include "core/json.hpp"
#include "core/parsing.hpp"
#include "models/families/experts.hpp"

namespace rankwise {
namespace {

void reject_unsupported_gemma4_settings(const Config& config) {
  for (const char* key : {"hidden_size_per_layer_input", "num_kv_shared_layers"}) {
    if (config.get(key, 0) == 0) continue;
    config.throw_invalid_value(key, "is not supported: Gemma 4 E2B and E4B need it; use a larger Gemma 4 model");
  }
  require_setting<std::string>(config, "use_bidirectional_attention", "vision");
}

/// Returns the RoPE settings of a layer type.
Config get_gemma4_rope_section(const Config& config, bool is_sliding) {
  const char* const type = is_sliding ? "sliding_attention" : "full_attention";
  if (config.has("rope_parameters")) {
    const Config section = config.get_section("rope_parameters").get_section(type);
    section.get_positive_number("rope_theta");  // It has no default.
    return section;
  }
  return {is_sliding ? Json{{"rope_theta", 1e4}}
                     : Json{{"rope_type", "proportional"}, {"partial_rotary_factor", 0.25}, {"rope_theta", 1e6}},
          "Gemma 4's default RoPE"};
}

/// transformers saves the heads of the full attention layers as per_layer_config, which replaces the global_* keys.
HeadLayout read_gemma4_heads(const Config& config, int layer_index, bool is_sliding) {
  int head_size = config.get_positive_int("head_dim");
  int kv_count = config.get_positive_int("num_key_value_heads");
  const Config layers = config.get_section("per_layer_config");
  for (const std::string& layer_key : layers.list_keys()) {
    const std::optional<int> index = parse_number<int>(layer_key);
    if (!index) layers.throw_invalid_value(layer_key, "must have a layer index as its key");
    if (index != layer_index) continue;
    const Config overrides = layers.get_section(layer_key);
    for (const std::string& key : overrides.list_keys()) {
      if (key != "head_dim" && key != "num_key_value_heads") overrides.throw_invalid_value(key, "is not supported");
    }
    head_size = overrides.get_positive_int("head_dim", head_size);
    kv_count = overrides.get_positive_int("num_key_value_heads", kv_count);
  }
  if (!is_sliding && !config.has("per_layer_config") && !config.is_null("per_layer_config")) {
    head_size = config.get_positive_int("global_head_dim", 512);
    if (config.get("attention_k_eq_v", false))
      kv_count = config.get_positive_int("num_global_key_value_heads", kv_count);
  }
  return {config.get_positive_int("num_attention_heads"), kv_count, head_size, head_size};
}

/// Returns the layer's maximum context length.
Index set_gemma4_attention(const Config& config, LlamaLayer& layer) {
  // As in transformers, the last layer always has full attention.
  const bool is_sliding = (config.has("layer_types") ? is_sliding_layer(config, layer.index) : layer.index % 6 != 5) &&
                          layer.index + 1 < config.get_positive_int("num_hidden_layers");
  const HeadLayout heads = read_gemma4_heads(config, layer.index, is_sliding);
  const PositionConfig positions =
      read_position_config(config, get_gemma4_rope_section(config, is_sliding), heads.get_global_heads().key_size, {});
  const std::string prefix = layer.prefix + "self_attn.";
  // Without v_proj, V is a second copy of the K projection's rows, which gets neither the K norm's weight nor RoPE.
  const char* const value_module = !is_sliding && config.get("attention_k_eq_v", false) ? "k_proj" : "v_proj";
  const LinearStorage storage{.has_bias = config.get("attention_bias", false)};
  QkNormSpec norm = make_per_head_qk_norm(prefix, heads, layer.epsilon);
  norm.normalizes_values = true;
  layer.spec.attention = {.heads = heads,
                          .qkv = make_separate_qkv({prefix + "q_proj", prefix + "k_proj", prefix + value_module}, heads,
                                                   layer.hidden_size, storage),
                          .output = make_attention_output(prefix + "o_proj", heads, layer.hidden_size, storage),
                          .rope = positions.rope,
                          .window = is_sliding ? config.get_positive_int("sliding_window") : 0,
                          .qk_norm = norm};
  return positions.max_context_length;
}

ParallelMoeSpec make_gemma4_moe_spec(const Config& config, const LlamaLayer& layer) {
  const int count = config.get_in_range("num_experts", 1, kMaxExpertCount);
  const MoeSpec moe{
      .router = make_replicated_linear(layer.prefix + "router.proj", count, layer.hidden_size, {}),
      .routing = {.top_k = config.get_in_range("top_k_experts", 1, count), .normalizes = true},
      .expert_count = count,
      .make_expert = stack_experts(remove_weight_suffix(make_fused_expert(
                                       layer, layer.prefix + "experts.gate_up_proj", layer.prefix + "experts.down_proj",
                                       config.get_positive_int("moe_intermediate_size"))),
                                   count),
      .layer_index = layer.index,
      .expert_scales = make_replicated_spec(layer.prefix + "router.per_expert_scale", {count})};
  return {.moe = moe,
          .router_norm = {.epsilon = static_cast<float>(layer.epsilon),
                          .weight = make_replicated_spec(layer.prefix + "router.scale", {layer.hidden_size}),
                          .weight_factor = static_cast<float>(1 / std::sqrt(layer.hidden_size))},
          .input_norm = layer.make_norm("pre_feedforward_layernorm_2"),
          .output_norm = layer.make_norm("post_feedforward_layernorm_2"),
          .mlp_output_norm = layer.make_norm("post_feedforward_layernorm_1"),
          .sum_norm = layer.make_norm("post_feedforward_layernorm")};
}

}  // namespace

ModelSpec build_gemma4_spec(const Config& stored_config) {
  const Config config = stored_config.with_defaults({{"vocab_size", 262144},
                                                     {"hidden_size", 2304},
                                                     {"intermediate_size", 9216},
                                                     {"num_hidden_layers", 30},
                                                     {"num_attention_heads", 8},
                                                     {"num_key_value_heads", 4},
                                                     {"head_dim", 256},
                                                     {"max_position_embeddings", 131072},
                                                     {"sliding_window", 512},
                                                     {"hidden_size_per_layer_input", 256}});
  reject_unsupported_gemma4_settings(config);
  std::vector<Index> context_lengths;
  const auto customize_layer = [&](LlamaLayer& layer) {
    context_lengths.push_back(set_gemma4_attention(config, layer));
    DecoderLayerSpec& spec = layer.spec;
    spec.norms = {layer.make_norm("input_layernorm"), layer.make_norm("post_attention_layernorm"),
                  layer.make_norm("pre_feedforward_layernorm")};
    if (config.get("enable_moe_block", false)) {
      spec.parallel_moe = make_gemma4_moe_spec(config, layer);
    } else {
      spec.norms.post_feed_forward = layer.make_norm("post_feedforward_layernorm");
    }
    spec.output_scale = make_replicated_spec(layer.prefix + "layer_scalar", {1});
  };
  ModelSpec model =
      build_llama_variant_spec(config, {.rope_section = get_gemma4_rope_section(config, false),
                                        .activation = read_activation(config, "hidden_activation", "gelu_pytorch_tanh"),
                                        .is_tied_by_default = true,
                                        .customize_layer = customize_layer});
  model.max_context_length = std::ranges::min(context_lengths);
  model.embedding_scale = static_cast<float>(std::sqrt(model.hidden_size));
  model.logit_softcap = static_cast<float>(config.get_positive_number("final_logit_softcapping", 0));
  model.naming.unused_prefixes = {"embed_vision.", "embed_audio.", "audio_tower."};
  return model;
}

}  // namespace rankwise
