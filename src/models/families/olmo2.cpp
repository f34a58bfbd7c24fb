#include "models/families/common.hpp"

namespace rankwise {

ModelSpec build_olmo2_spec(const Config& stored_config) {
  const Config config = stored_config.with_defaults({{"vocab_size", 50304},
                                                     {"hidden_size", 4096},
                                                     {"intermediate_size", 11008},
                                                     {"num_hidden_layers", 32},
                                                     {"num_attention_heads", 32},
                                                     {"max_position_embeddings", 2048}});
  const LinearStorage storage{.has_bias = config.get("attention_bias", false)};
  const auto customize_layer = [](LlamaLayer& layer) {
    DecoderLayerSpec& spec = layer.spec;
    spec.attention.qk_norm = make_cross_head_qk_norm(layer.prefix + "self_attn.", spec.attention.heads, layer.epsilon);
    spec.norms = {.post_mixer = layer.make_norm("post_attention_layernorm"),
                  .post_feed_forward = layer.make_norm("post_feedforward_layernorm")};
  };
  ModelSpec model = build_llama_variant_spec(
      config, {.default_epsilon = 1e-5, .qkv = storage, .output = storage, .customize_layer = customize_layer});
  reject_sliding_window(config, model);
  return model;
}

}  // namespace rankwise
