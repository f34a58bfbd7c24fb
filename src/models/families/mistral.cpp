#include "core/json.hpp"
#include "models/families/common.hpp"

namespace rankwise {
namespace {

/// Returns the sliding window of every layer, or zero.
int read_uniform_window(const Config& config) {
  if (config.has("layer_types")) config.throw_invalid_value("layer_types", "is not supported by Mistral; remove it");
  return config.get_positive_int("sliding_window", 0);
}

Config get_ministral_rope_section(const Config& config) {
  if (config.has("rope_parameters") || config.has("rope_scaling")) return get_rope_section(config);
  return {{{"rope_type", "yarn"},
           {"rope_theta", 1e6},
           {"factor", 16},
           {"original_max_position_embeddings", 16384},
           {"mscale", 1},
           {"mscale_all_dim", 1},
           {"llama_4_scaling_beta", 0.1}},
          "Ministral 3's default rope_parameters"};
}

std::optional<QueryScaling> read_query_scaling(const Config& rope_section) {
  if (rope_section.get("llama_4_scaling_beta", 0.0) == 0) return std::nullopt;
  return QueryScaling{static_cast<float>(rope_section.get_positive_number("llama_4_scaling_beta")),
                      rope_section.get_positive_int("original_max_position_embeddings")};
}

}  // namespace

ModelSpec build_mistral_spec(const Config& stored_config) {
  const Config config = stored_config.with_defaults({{"vocab_size", 32000},
                                                     {"hidden_size", 4096},
                                                     {"intermediate_size", 14336},
                                                     {"num_hidden_layers", 32},
                                                     {"num_attention_heads", 32},
                                                     {"max_position_embeddings", 131072},
                                                     {"num_key_value_heads", 8},
                                                     {"sliding_window", 4096}});
  const int window = read_uniform_window(config);
  return build_llama_variant_spec(
      config, {.customize_layer = [&](LlamaLayer& layer) { layer.spec.attention.window = window; }});
}

ModelSpec build_ministral3_spec(const Config& stored_config) {
  const Config config = stored_config.with_defaults({{"vocab_size", 131072},
                                                     {"hidden_size", 4096},
                                                     {"intermediate_size", 14336},
                                                     {"num_hidden_layers", 34},
                                                     {"num_attention_heads", 32},
                                                     {"num_key_value_heads", 8},
                                                     {"head_dim", 128},
                                                     {"max_position_embeddings", 262144}});
  const Config rope_section = get_ministral_rope_section(config);
  const auto customize_layer = [&](LlamaLayer& layer) {
    layer.spec.attention.window = read_uniform_window(config);
    layer.spec.attention.query_scaling = read_query_scaling(rope_section);
  };
  return build_llama_variant_spec(
      config, {.default_epsilon = 1e-5, .rope_section = rope_section, .customize_layer = customize_layer});
}

ModelSpec build_mistral3_text_spec(const Config& config) {
  const auto model_type = config.get<std::string>("model_type");
  if (model_type == "mistral") return build_mistral_spec(config);
  if (model_type == "ministral3") return build_ministral3_spec(config);
  config.throw_invalid_value("model_type", "is not supported; the text model must be mistral or ministral3");
}

}  // namespace rankwise
