#include "core/json.hpp"
#include "models/families/experts.hpp"

namespace rankwise {
namespace {

/// The experts are stacked, and gate and up outputs alternate in gate_up_proj.
MoeSpec make_gpt_oss_moe_spec(const Config& config, const LlamaLayer& layer) {
  MoeConfig moe = read_moe_config(config, "num_local_experts", "num_experts", "intermediate_size");
  moe.routing.normalizes = true;  // This equals a softmax over the selected logits.
  const std::string prefix = layer.prefix + "mlp.experts.";
  const Index size = moe.intermediate_size;
  const bool is_mxfp4 = config.get_section("quantization_config").get<std::string>("quant_method", "") == "mxfp4";
  const LinearStorage storage{.transposed = !is_mxfp4};
  const ShardingSpec interleaved_blocks{.extent = 2 * size, .unit_size = 2 * kShardBlockSize};
  const MlpSpec expert{
      .up = make_column_parallel({{prefix + "gate_up_proj", 2 * size, interleaved_blocks}}, layer.hidden_size, storage),
      .down = make_row_parallel(prefix + "down_proj", layer.hidden_size, make_block_partition(size), storage),
      .activation = Activation::clamped_swiglu,
      .is_interleaved = true};
  return {.router = make_replicated_linear(layer.prefix + "mlp.router", moe.expert_count, layer.hidden_size,
                                           {.has_bias = true}),
          .routing = moe.routing,
          .expert_count = moe.expert_count,
          .make_expert = stack_experts(remove_weight_suffix(expert), moe.expert_count),
          .layer_index = layer.index,
          .swiglu = {static_cast<float>(config.get_positive_number("swiglu_alpha", 1.702)),
                     static_cast<float>(config.get_positive_number("swiglu_limit", 7))},
          .gate_up_biases = make_replicated_spec(prefix + "gate_up_proj_bias", {moe.expert_count, 2 * size}),
          .down_biases = make_replicated_spec(prefix + "down_proj_bias", {moe.expert_count, layer.hidden_size})};
}

Config get_gpt_oss_rope_section(const Config& config) {
  if (config.has("rope_parameters") || !config.is_empty("rope_scaling")) return get_rope_section(config);
  return {Json{{"rope_type", "yarn"}, {"factor", 32}, {"truncate", false}, {"original_max_position_embeddings", 4096}},
          "gpt-oss's default RoPE"};
}

}  // namespace

ModelSpec build_gpt_oss_spec(const Config& stored_config) {
  const Config config = stored_config.with_defaults({{"vocab_size", 201088},
                                                     {"hidden_size", 2880},
                                                     {"intermediate_size", 2880},
                                                     {"num_hidden_layers", 36},
                                                     {"num_attention_heads", 64},
                                                     {"num_key_value_heads", 8},
                                                     {"head_dim", 64},
                                                     {"max_position_embeddings", 131072},
                                                     {"sliding_window", 128},
                                                     {"num_local_experts", 128},
                                                     {"num_experts_per_tok", 4}});
  const auto customize_layer = [&](LlamaLayer& layer) {
    AttentionSpec& attention = layer.spec.attention;
    const Index head_count = attention.heads.get_global_heads().query_count;
    attention.sinks =
        WeightSpec{{TensorSegment{layer.prefix + "self_attn.sinks", {head_count}, ShardingSpec{.extent = head_count}}}};
    if (config.has("layer_types") ? is_sliding_layer(config, layer.index) : layer.index % 2 == 0) {
      attention.window = config.get_positive_int("sliding_window");
    }
    layer.spec.moe = make_gpt_oss_moe_spec(config, layer);
  };
  const LinearStorage storage{.has_bias = config.get("attention_bias", true)};
  return build_llama_variant_spec(config, {.default_epsilon = 1e-5,
                                           .qkv = storage,
                                           .output = storage,
                                           .rope = {.default_theta = 150000},
                                           .rope_section = get_gpt_oss_rope_section(config),
                                           .customize_layer = customize_layer});
}

}  // namespace rankwise
