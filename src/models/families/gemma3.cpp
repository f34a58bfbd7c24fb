#include <cmath>

#include "models/families/common.hpp"

namespace rankwise {
namespace {

/// transformers 5 has a section of rope_parameters for each layer type. transformers 4 has a top-level theta for each,
/// and a rope_scaling that affects only the full attention layers.
Config get_layer_rope_section(const Config& config, bool is_sliding) {
  const Config parameters = config.get_section("rope_parameters");
  for (const std::string& key : parameters.list_keys()) {
    if (key != "full_attention" && key != "sliding_attention") {
      parameters.throw_invalid_value(key, R"(must be under "full_attention" or "sliding_attention")");
    }
  }
  if (is_sliding) return parameters.get_section("sliding_attention");
  return config.get_section("rope_scaling").with_defaults(parameters.get_section("full_attention"));
}

void reject_unsupported_gemma_settings(const Config& config) {
  for (const char* key : {"attn_logit_softcapping", "final_logit_softcapping"}) {
    if (config.has(key)) config.throw_invalid_value(key, "is not supported; Gemma 3 models set it to null");
  }
  if (config.get("use_bidirectional_attention", false)) {
    config.throw_invalid_value("use_bidirectional_attention", "is not supported; only causal models can be run");
  }
}

}  // namespace

ModelSpec build_gemma3_spec(const Config& stored_config) {
  const Config config = stored_config.with_defaults({{"vocab_size", 262208},
                                                     {"hidden_size", 2304},
                                                     {"intermediate_size", 9216},
                                                     {"num_hidden_layers", 26},
                                                     {"num_attention_heads", 8},
                                                     {"num_key_value_heads", 4},
                                                     {"head_dim", 256},
                                                     {"max_position_embeddings", 131072},
                                                     {"query_pre_attn_scalar", 256},
                                                     {"sliding_window", 4096},
                                                     {"sliding_window_pattern", 6}});
  reject_unsupported_gemma_settings(config);
  const PositionConfig sliding =
      read_position_config(config, get_layer_rope_section(config, true), config.get_positive_int("head_dim"),
                           {.theta_key = "rope_local_base_freq"});

  const auto customize_layer = [&](LlamaLayer& layer) {
    const auto make_norm = [&](const char* module) { return add_unit_offset(layer.make_norm(module)); };
    layer.spec.norms = {make_norm("input_layernorm"), make_norm("post_attention_layernorm"),
                        make_norm("pre_feedforward_layernorm"), make_norm("post_feedforward_layernorm")};
    AttentionSpec& attention = layer.spec.attention;
    attention.scale = static_cast<float>(1 / std::sqrt(config.get_positive_number("query_pre_attn_scalar")));
    attention.qk_norm =
        add_unit_offset(make_per_head_qk_norm(layer.prefix + "self_attn.", attention.heads, layer.epsilon));
    const bool is_sliding = config.has("layer_types")
                                ? is_sliding_layer(config, layer.index)
                                : (layer.index + 1) % config.get_positive_int("sliding_window_pattern") != 0;
    if (!is_sliding) return;
    attention.window = config.get_positive_int("sliding_window");
    attention.rope = sliding.rope;
  };
  const LinearStorage storage{.has_bias = config.get("attention_bias", false)};
  ModelSpec model =
      build_llama_variant_spec(config, {.qkv = storage,
                                        .output = storage,
                                        .rope = {.default_theta = 1e6},
                                        .rope_section = get_layer_rope_section(config, false),
                                        .activation = read_activation(config, "hidden_activation", "gelu_pytorch_tanh"),
                                        .is_tied_by_default = true,
                                        .customize_layer = customize_layer});
  model.max_context_length = std::min(model.max_context_length, sliding.max_context_length);
  model.embedding_scale = static_cast<float>(std::sqrt(model.hidden_size));
  model.final_norm = add_unit_offset(model.final_norm);
  return model;
}

}  // namespace rankwise
