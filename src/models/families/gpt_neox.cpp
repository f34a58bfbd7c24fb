#include "models/families/common.hpp"

namespace rankwise {

ModelSpec build_gpt_neox_spec(const Config& stored_config) {
  const Config config = stored_config.with_defaults({{"vocab_size", 50432},
                                                     {"hidden_size", 6144},
                                                     {"intermediate_size", 24576},
                                                     {"num_hidden_layers", 44},
                                                     {"num_attention_heads", 64},
                                                     {"max_position_embeddings", 2048}});
  const int hidden_size = config.get_positive_int("hidden_size");
  const HeadLayout heads = read_head_layout(config, "num_attention_heads", hidden_size, std::nullopt);
  const Index intermediate_size = config.get_positive_int("intermediate_size");
  const double epsilon = config.get_positive_number("layer_norm_eps", 1e-5);
  const Activation activation = read_activation(config, "hidden_act", "gelu");
  const LinearStorage attention{.has_bias = config.get("attention_bias", true)};
  const PositionConfig positions =
      read_position_config(config, heads.get_global_heads().key_size,
                           {.theta_key = "rotary_emb_base", .partial_key = "rotary_pct", .default_partial = 0.25});

  ModelSpec model{.hidden_size = hidden_size,
                  .max_context_length = positions.max_context_length,

                  .final_norm = make_layer_norm("gpt_neox.final_layer_norm", hidden_size, epsilon),
                  .naming = {"gpt_neox.", {".attention.bias", ".attention.masked_bias", "rotary_emb.inv_freq"}}};
  add_embeddings(config, "gpt_neox.embed_in", "embed_out", false, model);
  // transformers 5 names the LM head "lm_head" in memory, and so in a checkpoint saved from its state dict.
  model.naming.aliases["lm_head.weight"] = model.lm_head.value_or(model.embedding).segments.front().tensor;
  for (int layer = 0; layer < read_layer_count(config, "num_hidden_layers"); ++layer) {
    const std::string prefix = fmt::format("gpt_neox.layers.{}.", layer);
    model.layers.push_back({
        .norms = {.pre_mixer = make_layer_norm(prefix + "input_layernorm", hidden_size, epsilon),
                  .pre_feed_forward = make_layer_norm(prefix + "post_attention_layernorm", hidden_size, epsilon)},
        .attention = {.heads = heads,
                      .qkv = make_grouped_qkv(prefix + "attention.query_key_value", heads, hidden_size, attention),
                      .output = make_attention_output(prefix + "attention.dense", heads, hidden_size, attention),
                      .scale = get_attention_scale(heads),
                      .rope = positions.rope},
        .mlp = make_ungated_mlp(prefix + "mlp.dense_h_to_4h", prefix + "mlp.dense_4h_to_h", hidden_size,
                                intermediate_size, activation, {.has_bias = true}),
        .has_parallel_residual = config.get("use_parallel_residual", true),
    });
  }
  return model;
}

}  // namespace rankwise
