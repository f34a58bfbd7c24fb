#include "models/families/experts.hpp"

namespace rankwise {

ModelSpec build_glm4_moe_spec(const Config& stored_config) {
  const Config config = stored_config.with_defaults({{"vocab_size", 151552},
                                                     {"hidden_size", 4096},
                                                     {"intermediate_size", 10944},
                                                     {"num_hidden_layers", 46},
                                                     {"num_attention_heads", 96},
                                                     {"num_key_value_heads", 8},
                                                     {"max_position_embeddings", 131072},
                                                     {"first_k_dense_replace", 1},
                                                     {"moe_intermediate_size", 1408},
                                                     {"n_routed_experts", 128},
                                                     {"n_shared_experts", 1},
                                                     {"num_experts_per_tok", 8},
                                                     {"n_group", 1},
                                                     {"topk_group", 1}});
  const DeepseekExperts experts(config, DeepseekExperts::Version::v3);
  const auto customize_layer = [&](LlamaLayer& layer) {
    AttentionSpec& attention = layer.spec.attention;
    if (config.get("use_qk_norm", false)) {
      attention.qk_norm = make_per_head_qk_norm(layer.prefix + "self_attn.", attention.heads, layer.epsilon);
    }
    experts.customize_layer(layer);
  };
  ModelSpec model = build_llama_variant_spec(config, {.default_epsilon = 1e-5,
                                                      .qkv = {.has_bias = config.get("attention_bias", false)},
                                                      .rope = {.default_partial = 0.5},
                                                      .customize_layer = customize_layer});
  reject_sliding_window(config, model);
  ignore_prediction_layers(config, model);
  return model;
}

}  // namespace rankwise
