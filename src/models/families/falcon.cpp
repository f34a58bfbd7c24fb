#include "models/families/common.hpp"

namespace rankwise {
namespace {

/// The new decoder architecture reads only num_kv_heads, and the old one only multi_query.
std::optional<int> read_kv_heads(const Config& config, bool is_new_architecture) {
  if (is_new_architecture) return config.find<int>("num_kv_heads");
  return config.get("multi_query", true) ? std::optional(1) : std::nullopt;
}

}  // namespace

ModelSpec build_falcon_spec(const Config& stored_config) {
  const Config config = stored_config.with_defaults(
      {{"vocab_size", 65024}, {"hidden_size", 4544}, {"num_hidden_layers", 32}, {"num_attention_heads", 71}});
  constexpr int kDefaultContext = 2048;
  const bool is_new_architecture = config.get("new_decoder_architecture", false);
  const bool is_parallel = config.get("parallel_attn", true);
  if (is_new_architecture && !is_parallel) {
    config.throw_invalid_value("parallel_attn", "is incompatible with new_decoder_architecture=true");
  }
  const bool has_two_norms = is_new_architecture && config.get_positive_int("num_ln_in_parallel_attn", 2) == 2;

  const int hidden_size = config.get_positive_int(config.has("n_embed") ? "n_embed" : "hidden_size");
  const HeadLayout heads =
      read_head_layout(config, "num_attention_heads", hidden_size, read_kv_heads(config, is_new_architecture));
  const Index intermediate_size =
      config.has("ffn_hidden_size") ? config.get_positive_int("ffn_hidden_size") : Index{4} * hidden_size;
  const double epsilon = config.get_positive_number("layer_norm_epsilon", 1e-5);
  const Activation activation = read_activation(config, "activation", "gelu");
  const LinearStorage storage{.has_bias = config.get("bias", false)};
  const bool alibi = config.get("alibi", false);
  const PositionConfig positions =
      alibi ? PositionConfig{.max_context_length = config.get_positive_int("max_position_embeddings", kDefaultContext)}
            : read_position_config(config, heads.get_global_heads().key_size, {.default_context = kDefaultContext});

  ModelSpec model{.hidden_size = hidden_size,
                  .max_context_length = positions.max_context_length,

                  .final_norm = make_layer_norm("transformer.ln_f", hidden_size, epsilon),
                  .naming = {"transformer.", {"rotary_emb.inv_freq"}}};
  add_embeddings(config, "transformer.word_embeddings", "lm_head", true, model);
  for (int layer = 0; layer < read_layer_count(config, "num_hidden_layers"); ++layer) {
    const std::string prefix = fmt::format("transformer.h.{}.", layer);
    const auto make_norm = [&](const char* name) { return make_layer_norm(prefix + name, hidden_size, epsilon); };
    DecoderLayerSpec& spec = model.layers.emplace_back(DecoderLayerSpec{
        .norms = {.pre_mixer = make_norm(has_two_norms ? "ln_attn" : "input_layernorm")},
        .attention = {.heads = heads,
                      .qkv = make_grouped_qkv(prefix + "self_attention.query_key_value", heads, hidden_size, storage),
                      .output = make_attention_output(prefix + "self_attention.dense", heads, hidden_size, storage),
                      .scale = get_attention_scale(heads),
                      .rope = positions.rope,
                      .alibi = alibi},
        .mlp = make_ungated_mlp(prefix + "mlp.dense_h_to_4h", prefix + "mlp.dense_4h_to_h", hidden_size,
                                intermediate_size, activation, storage),
        .has_parallel_residual = is_parallel,
    });
    if (has_two_norms || !is_parallel) {
      spec.norms.pre_feed_forward = make_norm(is_parallel ? "ln_mlp" : "post_attention_layernorm");
    }
  }
  return model;
}

}  // namespace rankwise
