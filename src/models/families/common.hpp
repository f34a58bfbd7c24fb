#pragma once

// Each family builds a `ModelSpec` from config.json. This header declares the builders and their common helpers.

#include <functional>
#include <string>
#include <string_view>

#include "loader/config.hpp"
#include "models/model_spec.hpp"
#include "models/rope_config.hpp"

namespace rankwise {

ModelSpec build_deepseek_v2_spec(const Config& config);
ModelSpec build_deepseek_v3_spec(const Config& config);
ModelSpec build_falcon_spec(const Config& config);
ModelSpec build_gemma3_spec(const Config& config);
ModelSpec build_gemma4_spec(const Config& config);
ModelSpec build_glm4_moe_spec(const Config& config);
ModelSpec build_gpt2_spec(const Config& config);
ModelSpec build_gpt_bigcode_spec(const Config& config);
ModelSpec build_gpt_neox_spec(const Config& config);
ModelSpec build_gpt_oss_spec(const Config& config);
ModelSpec build_granite_moe_spec(const Config& config);
ModelSpec build_llama_spec(const Config& config);
ModelSpec build_minimax_m2_spec(const Config& config);
ModelSpec build_ministral3_spec(const Config& config);
ModelSpec build_mistral_spec(const Config& config);
ModelSpec build_mistral3_text_spec(const Config& config);
ModelSpec build_mixtral_spec(const Config& config);
ModelSpec build_olmo2_spec(const Config& config);
ModelSpec build_phi3_spec(const Config& config);
ModelSpec build_qwen2_spec(const Config& config);
ModelSpec build_qwen3_spec(const Config& config);
ModelSpec build_qwen3_5_spec(const Config& config);
ModelSpec build_qwen3_5_moe_spec(const Config& config);
ModelSpec build_qwen3_moe_spec(const Config& config);

Activation read_activation(const Config& config, std::string_view key, const std::string& fallback);
int read_layer_count(const Config& config, std::string_view key);
/// Reads a layout with head size `hidden_size` / head count. `kv_count` defaults to the query head count.
HeadLayout read_head_layout(const Config& config, std::string_view count_key, int hidden_size,
                            std::optional<int> kv_count);
float get_attention_scale(const HeadLayout& heads);
/// Sets the token embedding of `model`, and either ties the LM head to it or adds a separate one.
void add_embeddings(const Config& config, const std::string& embedding, const std::string& lm_head,
                    bool tied_by_default, ModelSpec& model);
/// Returns the spec of down(activation(up(x))).
MlpSpec make_ungated_mlp(const std::string& up, const std::string& down, Index hidden_size, Index intermediate_size,
                         Activation activation, LinearStorage storage);
/// Returns true if layer_types gives a layer sliding_attention, and false for full_attention. Throws otherwise.
bool is_sliding_layer(const Config& config, int layer_index);
/// Rejects an active sliding window in a family without one: transformers' cache applies it, but its mask does not.
void reject_sliding_window(const Config& config, const ModelSpec& model);

/// A decoder layer with Llama's config keys and tensor names, which a family can customize.
struct LlamaLayer {
  int index = 0;
  std::string prefix;  ///< The prefix of its module names.
  Index hidden_size = 0;
  Index intermediate_size = 0;
  double epsilon = 0;
  DecoderLayerSpec spec;

  NormSpec make_norm(const std::string& module) const { return make_rms_norm(prefix + module, hidden_size, epsilon); }
};

struct LlamaVariant {
  double default_epsilon = 1e-6;
  std::optional<int> default_head_size;
  std::optional<int> head_size;  ///< Overrides head_dim.
  LinearStorage qkv;
  LinearStorage output;
  LinearStorage mlp;
  RopeConventions rope;
  std::optional<Config> rope_section;    ///< Overrides rope_scaling and rope_parameters.
  std::optional<Activation> activation;  ///< Overrides hidden_act.
  bool is_tied_by_default = false;
  std::function<void(LlamaLayer&)> customize_layer = [](LlamaLayer&) {};
};

ModelSpec build_llama_variant_spec(const Config& config, const LlamaVariant& variant);

}  // namespace rankwise
