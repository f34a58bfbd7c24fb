#include <algorithm>

#include "models/families/experts.hpp"

namespace rankwise {

ModelSpec build_minimax_m2_spec(const Config& stored_config) {
  const Config config = stored_config.with_defaults({{"vocab_size", 200064},
                                                     {"hidden_size", 3072},
                                                     {"intermediate_size", 1536},
                                                     {"num_hidden_layers", 62},
                                                     {"num_attention_heads", 48},
                                                     {"num_key_value_heads", 8},
                                                     {"head_dim", 128},
                                                     {"max_position_embeddings", 196608},
                                                     {"num_local_experts", 256},
                                                     {"num_experts_per_tok", 8}});
  // Published configs have these keys, which transformers does not read.
  require_setting(config, "use_qk_norm", true);
  require_setting<std::string>(config, "qk_norm_type", "per_layer");
  require_setting<std::string>(config, "scoring_func", "sigmoid");
  require_setting(config, "use_routing_bias", true);
  require_setting(config, "shared_intermediate_size", 0);
  if (std::ranges::contains(config.get<std::vector<int>>("attn_type_list", {}), 0)) {
    config.throw_invalid_value("attn_type_list", "has linear attention layers, which MiniMax-M2 does not support");
  }

  MoeConfig moe = read_moe_config(config, "num_local_experts", "num_experts", "intermediate_size");
  moe.routing.scoring = ScoringFunction::sigmoid;
  moe.routing.normalizes = true;
  const auto customize_layer = [&](LlamaLayer& layer) {
    AttentionSpec& attention = layer.spec.attention;
    attention.qk_norm = make_cross_head_qk_norm(layer.prefix + "self_attn.", attention.heads, layer.epsilon);
    layer.spec.moe.emplace(make_moe_spec(layer, "block_sparse_moe", moe, kMixtralExpertNames)).correction_bias =
        make_replicated_spec(layer.prefix + "block_sparse_moe.e_score_correction_bias", {moe.expert_count});
  };
  const int head_size = config.get_positive_int("head_dim");
  const double partial_factor = static_cast<double>(config.get_positive_int("rotary_dim", head_size)) / head_size;
  ModelSpec model = build_llama_variant_spec(
      config, {.rope = {.default_partial = partial_factor, .default_theta = 5e6}, .customize_layer = customize_layer});
  reject_sliding_window(config, model);
  return model;
}

}  // namespace rankwise
