#include "models/families/common.hpp"

namespace rankwise {

ModelSpec build_phi3_spec(const Config& stored_config) {
  const Config config = stored_config.with_defaults({{"vocab_size", 32064},
                                                     {"hidden_size", 3072},
                                                     {"intermediate_size", 8192},
                                                     {"num_hidden_layers", 32},
                                                     {"num_attention_heads", 32},
                                                     {"max_position_embeddings", 4096},
                                                     {"original_max_position_embeddings", 4096}});
  const auto customize_layer = [&](LlamaLayer& layer) {
    AttentionSpec& attention = layer.spec.attention;
    attention.qkv = make_fused_qkv(layer.prefix + "self_attn.qkv_proj", attention.heads, layer.hidden_size, {});
    attention.window = config.get_positive_int("sliding_window", 0);
    const auto make_part = [&](Index base) {
      return OutputPart{layer.prefix + "mlp.gate_up_proj", 2 * layer.intermediate_size,
                        make_block_partition(layer.intermediate_size, base)};
    };
    layer.spec.mlp.up = make_column_parallel({make_part(0), make_part(layer.intermediate_size)}, layer.hidden_size, {});
  };
  const RopeConventions rope{.longrope_aliases = {"su", "yarn"}, .default_partial = 1};
  return build_llama_variant_spec(config, {.default_epsilon = 1e-5, .rope = rope, .customize_layer = customize_layer});
}

}  // namespace rankwise
