#include "models/families/common.hpp"

namespace rankwise {
namespace {

/// The differences between GPT-2 and GPTBigCode.
struct Gpt2Variant {
  LinearStorage storage;
  decltype(&make_fused_qkv) make_qkv;
  std::optional<int> kv_head_count;
};

ModelSpec build_gpt2_variant_spec(const Config& stored_config, const Gpt2Variant& variant) {
  const Config config = stored_config.with_defaults(
      {{"vocab_size", 50257}, {"n_embd", 768}, {"n_layer", 12}, {"n_head", 12}, {"n_positions", 1024}});
  // As in transformers, Llama's key for a size overrides GPT-2's.
  const auto select_key = [&](const char* llama_key, const char* gpt2_key) {
    return config.has(llama_key) ? llama_key : gpt2_key;
  };
  if (config.get("add_cross_attention", false)) config.throw_invalid_value("add_cross_attention", "is not supported");
  const int hidden_size = config.get_positive_int(select_key("hidden_size", "n_embd"));
  const HeadLayout heads =
      read_head_layout(config, select_key("num_attention_heads", "n_head"), hidden_size, variant.kv_head_count);
  const Index intermediate_size = config.has("n_inner") ? config.get_positive_int("n_inner") : Index{4} * hidden_size;
  const double epsilon = config.get_positive_number("layer_norm_epsilon", 1e-5);
  const Activation activation = read_activation(config, "activation_function", "gelu_new");

  ModelSpec model{.hidden_size = hidden_size,
                  .max_context_length = config.get_positive_int(select_key("max_position_embeddings", "n_positions")),
                  .final_norm = make_layer_norm("transformer.ln_f", hidden_size, epsilon),
                  .naming = {"transformer.", {".attn.bias", ".attn.masked_bias"}}};
  model.position_embedding = make_replicated_spec("transformer.wpe.weight", {model.max_context_length, hidden_size});
  add_embeddings(config, "transformer.wte", "lm_head", true, model);
  for (int layer = 0; layer < read_layer_count(config, select_key("num_hidden_layers", "n_layer")); ++layer) {
    const std::string prefix = fmt::format("transformer.h.{}.", layer);
    model.layers.push_back({
        .norms = {.pre_mixer = make_layer_norm(prefix + "ln_1", hidden_size, epsilon),
                  .pre_feed_forward = make_layer_norm(prefix + "ln_2", hidden_size, epsilon)},
        .attention = {.heads = heads,
                      .qkv = variant.make_qkv(prefix + "attn.c_attn", heads, hidden_size, variant.storage),
                      .output = make_attention_output(prefix + "attn.c_proj", heads, hidden_size, variant.storage),
                      .scale = config.get("scale_attn_weights", true) ? get_attention_scale(heads) : 1},
        .mlp = make_ungated_mlp(prefix + "mlp.c_fc", prefix + "mlp.c_proj", hidden_size, intermediate_size, activation,
                                variant.storage),
    });
  }
  return model;
}

}  // namespace

ModelSpec build_gpt2_spec(const Config& config) {
  ModelSpec model =
      build_gpt2_variant_spec(config, {.storage = {.has_bias = true, .transposed = true}, .make_qkv = make_fused_qkv});
  if (config.get("scale_attn_by_inverse_layer_idx", false)) {
    for (float depth = 0; DecoderLayerSpec& layer : model.layers) layer.attention.scale /= ++depth;
  }
  return model;
}

ModelSpec build_gpt_bigcode_spec(const Config& config) {
  const auto kv_head_count = config.get("multi_query", true) ? std::optional(1) : std::nullopt;
  return build_gpt2_variant_spec(
      config, {.storage = {.has_bias = true}, .make_qkv = make_grouped_qkv, .kv_head_count = kv_head_count});
}

}  // namespace rankwise
