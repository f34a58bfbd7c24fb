#include "models/families/experts.hpp"

namespace rankwise {
namespace {

/// input_linear is [experts, gate and then up rows, hidden size], and output_linear is [experts, hidden size, columns].
MoeSpec make_stacked_moe_spec(const LlamaLayer& layer, const MoeConfig& moe) {
  const std::string prefix = layer.prefix + "block_sparse_moe.";
  const MlpSpec expert =
      make_fused_expert(layer, prefix + "input_linear", prefix + "output_linear", moe.intermediate_size);
  return {.router = make_replicated_linear(prefix + "router.layer", moe.expert_count, layer.hidden_size, {}),
          .routing = moe.routing,
          .expert_count = moe.expert_count,
          .make_expert = stack_experts(expert, moe.expert_count),
          .layer_index = layer.index};
}

}  // namespace

ModelSpec build_granite_moe_spec(const Config& stored_config) {
  const Config config = stored_config.with_defaults({{"vocab_size", 32000},
                                                     {"hidden_size", 4096},
                                                     {"intermediate_size", 11008},
                                                     {"num_hidden_layers", 32},
                                                     {"num_attention_heads", 32},
                                                     {"max_position_embeddings", 2048},
                                                     {"num_local_experts", 8},
                                                     {"num_experts_per_tok", 2}});
  MoeConfig moe = read_moe_config(config, "num_local_experts", "num_local_experts", "intermediate_size");
  moe.routing.normalizes = true;

  // Granite computes x += r * sublayer(norm(x)). The residual stream here is x / r instead, so that no sublayer needs
  // a factor. An RMS norm of x / r with epsilon / r² equals that of x.
  const double residual_multiplier = config.get_positive_number("residual_multiplier", 1);
  const auto rescale_norm = [&](NormSpec& norm) {
    norm.epsilon = static_cast<float>(norm.epsilon / (residual_multiplier * residual_multiplier));
  };
  const auto customize_layer = [&](LlamaLayer& layer) {
    DecoderLayerSpec& spec = layer.spec;
    spec.attention.scale = static_cast<float>(config.get_positive_number("attention_multiplier", 1));
    spec.moe = make_stacked_moe_spec(layer, moe);
    for (std::optional<NormSpec>* norm : {&spec.norms.pre_mixer, &spec.norms.pre_feed_forward}) {
      if (*norm) rescale_norm(**norm);
    }
  };
  const LinearStorage storage{.has_bias = config.get("attention_bias", false)};
  ModelSpec model =
      build_llama_variant_spec(config, {.qkv = storage, .output = storage, .customize_layer = customize_layer});
  model.embedding_scale =
      static_cast<float>(config.get_positive_number("embedding_multiplier", 1) / residual_multiplier);
  rescale_norm(model.final_norm);
  model.final_norm.weight_factor = static_cast<float>(1 / config.get_positive_number("logits_scaling", 1));
  reject_sliding_window(config, model);
  return model;
}

}  // namespace rankwise
