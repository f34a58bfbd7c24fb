#include <algorithm>

#include "models/families/experts.hpp"

namespace rankwise {

ModelSpec build_qwen3_moe_spec(const Config& stored_config) {
  const Config config = stored_config.with_defaults({{"vocab_size", 151936},
                                                     {"hidden_size", 2048},
                                                     {"intermediate_size", 6144},
                                                     {"num_hidden_layers", 24},
                                                     {"num_attention_heads", 32},
                                                     {"num_key_value_heads", 4},
                                                     {"max_position_embeddings", 32768},
                                                     {"sliding_window", 4096},
                                                     {"moe_intermediate_size", 768},
                                                     {"num_experts", 128},
                                                     {"num_experts_per_tok", 8}});
  if (config.has("layer_types")) config.throw_invalid_value("layer_types", "is not supported by Qwen3-MoE; remove it");
  MoeConfig moe = read_moe_config(config, "num_experts", "num_local_experts", "moe_intermediate_size");
  moe.routing.normalizes = config.get("norm_topk_prob", false);
  const auto dense_layers = config.get<std::vector<int>>("mlp_only_layers", {});
  const int sparse_step = config.get_positive_int("decoder_sparse_step", 1);
  const int window = config.get("use_sliding_window", false) ? config.get_positive_int("sliding_window", 0) : 0;
  const auto customize_layer = [&](LlamaLayer& layer) {
    AttentionSpec& attention = layer.spec.attention;
    attention.window = window;
    attention.qk_norm = make_per_head_qk_norm(layer.prefix + "self_attn.", attention.heads, layer.epsilon);
    if ((layer.index + 1) % sparse_step == 0 && !std::ranges::contains(dense_layers, layer.index)) {
      layer.spec.moe = make_moe_spec(layer, "mlp", moe);
    }
  };
  const LinearStorage storage{.has_bias = config.get("attention_bias", false)};
  return build_llama_variant_spec(config, {.qkv = storage, .output = storage, .customize_layer = customize_layer});
}

}  // namespace rankwise
