#include "models/families/common.hpp"

namespace rankwise {
namespace {

Config apply_qwen_defaults(const Config& config) {
  return config.with_defaults({{"vocab_size", 151936},
                               {"hidden_size", 4096},
                               {"intermediate_size", 22016},
                               {"num_hidden_layers", 32},
                               {"num_attention_heads", 32},
                               {"max_position_embeddings", 32768},
                               {"num_key_value_heads", 32}});
}

int read_window(const Config& config, int layer_index) {
  constexpr int kDefaultWindow = 4096;
  constexpr int kDefaultFullLayerCount = 28;
  const bool is_enabled = config.get("use_sliding_window", false) && !config.is_null("sliding_window");
  const bool is_sliding = config.has("layer_types")
                              ? is_sliding_layer(config, layer_index)
                              : is_enabled && layer_index >= config.get("max_window_layers", kDefaultFullLayerCount);
  if (is_sliding && !is_enabled) {
    config.throw_invalid_value("layer_types", "needs use_sliding_window=true and a sliding_window");
  }
  return is_sliding ? config.get_positive_int("sliding_window", kDefaultWindow) : 0;
}

}  // namespace

ModelSpec build_qwen2_spec(const Config& config) {
  const auto customize_layer = [&](LlamaLayer& layer) {
    layer.spec.attention.window = read_window(config, layer.index);
  };
  return build_llama_variant_spec(apply_qwen_defaults(config),
                                  {.qkv = {.has_bias = true}, .customize_layer = customize_layer});
}

ModelSpec build_qwen3_spec(const Config& config) {
  const LinearStorage storage{.has_bias = config.get("attention_bias", false)};
  const auto customize_layer = [&](LlamaLayer& layer) {
    AttentionSpec& attention = layer.spec.attention;
    attention.window = read_window(config, layer.index);
    attention.qk_norm = make_per_head_qk_norm(layer.prefix + "self_attn.", attention.heads, layer.epsilon);
  };
  return build_llama_variant_spec(
      apply_qwen_defaults(config),
      {.default_head_size = 128, .qkv = storage, .output = storage, .customize_layer = customize_layer});
}

}  // namespace rankwise
