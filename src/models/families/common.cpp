#include "models/families/common.hpp"

#include <cmath>
#include <map>

namespace rankwise {

Activation read_activation(const Config& config, std::string_view key, const std::string& fallback) {
  const std::map<std::string, Activation> activations{
      {"silu", Activation::silu},           {"swish", Activation::silu},
      {"gelu", Activation::gelu},           {"gelu_new", Activation::gelu_tanh},
      {"gelu_fast", Activation::gelu_tanh}, {"gelu_pytorch_tanh", Activation::gelu_tanh},
      {"relu", Activation::relu},
  };
  const auto found = activations.find(config.get(key, fallback));
  if (found == activations.end()) config.throw_invalid_value(key, "is not a supported activation");
  return found->second;
}

int read_layer_count(const Config& config, std::string_view key) {
  constexpr int kMaxLayers = 4096;
  if (config.get_positive_int(key) > kMaxLayers) {
    config.throw_invalid_value(key, fmt::format("exceeds the limit of {}", kMaxLayers));
  }
  return config.get_positive_int(key);
}

HeadLayout read_head_layout(const Config& config, std::string_view count_key, int hidden_size,
                            std::optional<int> kv_count) {
  const int count = config.get_positive_int(count_key);
  if (hidden_size % count != 0) config.throw_invalid_value(count_key, "does not divide the hidden size");
  return {count, kv_count.value_or(count), hidden_size / count, hidden_size / count};
}

float get_attention_scale(const HeadLayout& heads) {
  return 1 / std::sqrt(static_cast<float>(heads.get_global_heads().key_size));
}

void add_embeddings(const Config& config, const std::string& embedding, const std::string& lm_head,
                    bool tied_by_default, ModelSpec& model) {
  model.vocab_size = config.get_positive_int("vocab_size");
  model.embedding = make_vocab_parallel(embedding, model.vocab_size, model.hidden_size);
  if (config.get("tie_word_embeddings", tied_by_default)) {
    model.naming.aliases[lm_head + ".weight"] = embedding + ".weight";
  } else {
    model.lm_head = make_vocab_parallel(lm_head, model.vocab_size, model.hidden_size);
  }
}

MlpSpec make_ungated_mlp(const std::string& up, const std::string& down, Index hidden_size, Index intermediate_size,
                         Activation activation, LinearStorage storage) {
  return {
      make_column_parallel({{up, intermediate_size, make_block_partition(intermediate_size)}}, hidden_size, storage),
      make_row_parallel(down, hidden_size, make_block_partition(intermediate_size), storage), activation};
}

bool is_sliding_layer(const Config& config, int layer_index) {
  const auto types = config.get<std::vector<std::string>>("layer_types");
  const std::string type = layer_index < std::ssize(types) ? types[layer_index] : "";
  if (type != "sliding_attention" && type != "full_attention") {
    config.throw_invalid_value("layer_types",
                               fmt::format("must be full_attention or sliding_attention for layer {}", layer_index));
  }
  return type == "sliding_attention";
}

void reject_sliding_window(const Config& config, const ModelSpec& model) {
  if (config.get("use_sliding_window", true) && config.has("sliding_window") &&
      config.get_positive_int("sliding_window") < model.max_context_length) {
    config.throw_invalid_value("sliding_window", "is not supported by this family; remove it to use full attention");
  }
}

ModelSpec build_llama_variant_spec(const Config& config, const LlamaVariant& variant) {
  const int hidden_size = config.get_positive_int("hidden_size");
  const Index intermediate_size = config.get_positive_int("intermediate_size");
  const int head_count = config.get_positive_int("num_attention_heads");
  const int head_size =
      variant.head_size
          ? *variant.head_size
          : config.get_positive_int("head_dim", variant.default_head_size.value_or(hidden_size / head_count));
  const HeadLayout heads(head_count, config.get_positive_int("num_key_value_heads", head_count), head_size, head_size);
  const double epsilon = config.get_positive_number("rms_norm_eps", variant.default_epsilon);
  const Activation activation =
      variant.activation ? *variant.activation : read_activation(config, "hidden_act", "silu");
  const PositionConfig positions = read_position_config(
      config, variant.rope_section ? *variant.rope_section : get_rope_section(config), head_size, variant.rope);

  ModelSpec model{.hidden_size = hidden_size,
                  .max_context_length = positions.max_context_length,
                  .final_norm = make_rms_norm("model.norm", hidden_size, epsilon),
                  .naming = {"model.", {"rotary_emb.inv_freq"}}};
  add_embeddings(config, "model.embed_tokens", "lm_head", variant.is_tied_by_default, model);
  for (int index = 0; index < read_layer_count(config, "num_hidden_layers"); ++index) {
    const std::string prefix = fmt::format("model.layers.{}.", index);
    const auto get_module = [&](char name) { return fmt::format("{}self_attn.{}_proj", prefix, name); };
    const auto make_part = [&](const char* name) {
      return OutputPart{prefix + name, intermediate_size, make_block_partition(intermediate_size)};
    };
    LlamaLayer layer{
        index,
        prefix,
        hidden_size,
        intermediate_size,
        epsilon,
        {
            .norms = {.pre_mixer = make_rms_norm(prefix + "input_layernorm", hidden_size, epsilon),
                      .pre_feed_forward = make_rms_norm(prefix + "post_attention_layernorm", hidden_size, epsilon)},
            .attention = {.heads = heads,
                          .qkv = make_separate_qkv({get_module('q'), get_module('k'), get_module('v')}, heads,
                                                   hidden_size, variant.qkv),
                          .output = make_attention_output(get_module('o'), heads, hidden_size, variant.output),
                          .scale = get_attention_scale(heads),
                          .rope = positions.rope},
            .mlp = {.up = make_column_parallel({make_part("mlp.gate_proj"), make_part("mlp.up_proj")}, hidden_size,
                                               variant.mlp),
                    .down = make_row_parallel(prefix + "mlp.down_proj", hidden_size,
                                              make_block_partition(intermediate_size), variant.mlp),
                    .activation = activation},
        }};
    variant.customize_layer(layer);
    model.layers.push_back(std::move(layer.spec));
  }
  return model;
}

}  // namespace rankwise
