#include "models/families/experts.hpp"

namespace rankwise {
namespace {

constexpr int kMaxConvolutionSize = 64;

bool is_delta_net_layer(const Config& config, int layer_index) {
  if (!config.has("layer_types")) return (layer_index + 1) % config.get_positive_int("full_attention_interval", 4) != 0;
  const auto types = config.get<std::vector<std::string>>("layer_types");
  const std::string type = layer_index < std::ssize(types) ? types[layer_index] : "";
  if (type != "linear_attention" && type != "full_attention") {
    config.throw_invalid_value("layer_types",
                               fmt::format("must be full_attention or linear_attention for layer {}", layer_index));
  }
  return type == "linear_attention";
}

HeadLayout read_delta_net_heads(const Config& config) {
  const int key_count = config.get_positive_int("linear_num_key_heads", 16);
  const int value_count = config.get_positive_int("linear_num_value_heads", 32);
  if (value_count % key_count != 0) {
    config.throw_invalid_value("linear_num_key_heads", fmt::format("does not divide the {} value heads", value_count));
  }
  return {value_count, key_count, config.get_in_range("linear_key_head_dim", 1, kMaxDeltaNetHeadSize),
          config.get_in_range("linear_value_head_dim", 1, kMaxDeltaNetHeadSize)};
}

/// Ranks divide the value heads, and each holds the Q and K of the key heads that those read.
AttentionSpec make_delta_net(const Config& config, const LlamaLayer& layer) {
  const HeadLayout layout = read_delta_net_heads(config);
  const Heads& heads = layout.get_global_heads();
  const std::string prefix = layer.prefix + "linear_attn.";
  GatedDeltaNetSpec delta_net{.kernel_size = config.get_in_range("linear_conv_kernel_dim", 1, kMaxConvolutionSize),
                              .epsilon = static_cast<float>(layer.epsilon)};

  const Index key_width = heads.get_key_columns().size();
  const Index channel_count = 2 * key_width + heads.get_output_width();
  const auto shard_key_heads = [&](Index offset) {
    return ShardingSpec{
        .extent = key_width, .unit_size = heads.key_size, .group_size = heads.group_size, .offset = offset};
  };
  const auto shard_value_heads = [&](Index head_size, Index offset = 0) {
    return ShardingSpec{.extent = heads.query_count * head_size, .unit_size = head_size, .offset = offset};
  };
  std::vector<OutputPart> parts;
  for (const ShardingSpec& sharding :
       {shard_key_heads(0), shard_key_heads(key_width), shard_value_heads(heads.value_size, 2 * key_width)}) {
    parts.push_back({prefix + "in_proj_qkv", channel_count, sharding});
    delta_net.convolution.segments.push_back(
        {prefix + "conv1d.weight", {channel_count, 1, delta_net.kernel_size}, sharding});
  }
  parts.push_back({prefix + "in_proj_z", heads.get_output_width(), shard_value_heads(heads.value_size)});
  delta_net.gates = make_column_parallel({{prefix + "in_proj_b", heads.query_count, shard_value_heads(1)},
                                          {prefix + "in_proj_a", heads.query_count, shard_value_heads(1)}},
                                         layer.hidden_size, {})
                        .weight;
  delta_net.log_decay_rates.segments.push_back({prefix + "A_log", {heads.query_count}, shard_value_heads(1)});
  delta_net.decay_biases.segments.push_back({prefix + "dt_bias", {heads.query_count}, shard_value_heads(1)});
  delta_net.norm_weight = make_replicated_spec(prefix + "norm.weight", {heads.value_size});
  return {.heads = layout,
          .qkv = make_column_parallel(parts, layer.hidden_size, {}),
          .output = make_attention_output(prefix + "out_proj", layout, layer.hidden_size, {}),
          .rope = layer.spec.attention.rope,  // It is unused, and this one adds no table.
          .variant = delta_net};
}

/// `customize_mlp` may replace a layer's MLP.
ModelSpec build_hybrid_spec(const Config& stored_config, const std::function<void(LlamaLayer&)>& customize_mlp) {
  const Config config = stored_config.with_defaults({{"vocab_size", 248320},
                                                     {"num_attention_heads", 16},
                                                     {"head_dim", 256},
                                                     {"max_position_embeddings", 32768},
                                                     {"linear_conv_kernel_dim", 4},
                                                     {"linear_key_head_dim", 128},
                                                     {"linear_value_head_dim", 128}});
  require_setting(config, "attn_output_gate", true);
  if (read_activation(config, "hidden_act", "silu") != Activation::silu) {
    config.throw_invalid_value("hidden_act", "is not supported by Gated DeltaNet's convolution; only silu is");
  }
  const LinearStorage storage{.has_bias = config.get("attention_bias", false)};
  const auto customize_layer = [&](LlamaLayer& layer) {
    layer.spec.norms = {.pre_mixer = add_unit_offset(layer.make_norm("input_layernorm")),
                        .pre_feed_forward = add_unit_offset(layer.make_norm("post_attention_layernorm"))};
    customize_mlp(layer);
    AttentionSpec& attention = layer.spec.attention;
    if (is_delta_net_layer(config, layer.index)) {
      attention = make_delta_net(config, layer);
      return;
    }
    const std::string prefix = layer.prefix + "self_attn.";
    attention.qkv = make_gated_qkv({prefix + "q_proj", prefix + "k_proj", prefix + "v_proj"}, attention.heads,
                                   layer.hidden_size, storage);
    attention.has_output_gate = true;
    attention.qk_norm = add_unit_offset(make_per_head_qk_norm(prefix, attention.heads, layer.epsilon));
  };
  // For text, the three axes of multimodal RoPE have equal positions, so it is plain RoPE.
  ModelSpec model = build_llama_variant_spec(
      config, {.output = storage, .rope = {.default_partial = 0.25}, .customize_layer = customize_layer});
  model.final_norm = add_unit_offset(model.final_norm);
  model.naming.optional_prefix = "language_model.";
  model.naming.unused_prefixes = {"visual.", "mtp."};
  return model;
}

}  // namespace

ModelSpec build_qwen3_5_spec(const Config& config) {
  return build_hybrid_spec(
      config.with_defaults(
          {{"hidden_size", 4096}, {"intermediate_size", 12288}, {"num_hidden_layers", 32}, {"num_key_value_heads", 4}}),
      [](LlamaLayer& /*layer*/) {});
}

ModelSpec build_qwen3_5_moe_spec(const Config& stored_config) {
  const Config config = stored_config.with_defaults({{"hidden_size", 2048},
                                                     {"intermediate_size", 1},  // No layer has a dense MLP.
                                                     {"num_hidden_layers", 40},
                                                     {"num_key_value_heads", 2},
                                                     {"moe_intermediate_size", 512},
                                                     {"num_experts", 256},
                                                     {"num_experts_per_tok", 8}});
  if (!config.is_empty("mlp_only_layers")) config.throw_invalid_value("mlp_only_layers", "is not supported by Qwen3.5");
  require_setting(config, "norm_topk_prob", true);
  MoeConfig moe = read_moe_config(config, "num_experts", "num_local_experts", "moe_intermediate_size");
  moe.routing.normalizes = true;
  const Index shared_size = config.get_positive_int("shared_expert_intermediate_size", 512);
  return build_hybrid_spec(config, [&](LlamaLayer& layer) {
    const std::string prefix = layer.prefix + "mlp.";
    MoeSpec& spec = layer.spec.moe.emplace(make_moe_spec(layer, "mlp", moe));
    const MlpSpec fused =
        make_fused_expert(layer, prefix + "experts.gate_up_proj", prefix + "experts.down_proj", moe.intermediate_size);
    spec.make_alternative_expert = stack_experts(remove_weight_suffix(fused), moe.expert_count);
    spec.shared_expert =
        make_expert_spec(prefix + "shared_expert.", {}, layer.hidden_size, shared_size, Activation::silu);
    spec.shared_expert_gate = make_replicated_spec(prefix + "shared_expert_gate.weight", {1, layer.hidden_size});
  });
}

}  // namespace rankwise
