#include "models/families/experts.hpp"

namespace rankwise {

ModelSpec build_mixtral_spec(const Config& stored_config) {
  const Config config = stored_config.with_defaults({{"vocab_size", 32000},
                                                     {"hidden_size", 4096},
                                                     {"intermediate_size", 14336},
                                                     {"num_hidden_layers", 32},
                                                     {"num_attention_heads", 32},
                                                     {"num_key_value_heads", 8},
                                                     {"max_position_embeddings", 131072},
                                                     {"num_local_experts", 8},
                                                     {"num_experts_per_tok", 2}});
  if (config.has("layer_types")) config.throw_invalid_value("layer_types", "is not supported by Mixtral; remove it");
  MoeConfig moe = read_moe_config(config, "num_local_experts", "num_experts", "intermediate_size");
  moe.routing.normalizes = true;
  const auto customize_layer = [&](LlamaLayer& layer) {
    layer.spec.attention.window = config.get_positive_int("sliding_window", 0);
    layer.spec.moe = make_moe_spec(layer, "block_sparse_moe", moe, kMixtralExpertNames);
  };
  return build_llama_variant_spec(
      config, {.default_epsilon = 1e-5, .rope = {.default_theta = 1e6}, .customize_layer = customize_layer});
}

}  // namespace rankwise
