#include "models/families/common.hpp"

namespace rankwise {

ModelSpec build_llama_spec(const Config& stored_config) {
  const Config config = stored_config.with_defaults({{"vocab_size", 32000},
                                                     {"hidden_size", 4096},
                                                     {"intermediate_size", 11008},
                                                     {"num_hidden_layers", 32},
                                                     {"num_attention_heads", 32},
                                                     {"max_position_embeddings", 2048}});
  const LinearStorage attention{.has_bias = config.get("attention_bias", false)};
  const LinearStorage mlp{.has_bias = config.get("mlp_bias", false)};
  ModelSpec model = build_llama_variant_spec(config, {.qkv = attention, .output = attention, .mlp = mlp});
  reject_sliding_window(config, model);
  return model;
}

}  // namespace rankwise
