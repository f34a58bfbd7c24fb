#include "models/registry.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "models/families/common.hpp"
#include "models/variants.hpp"

namespace rankwise {
namespace {

struct Family {
  std::string_view model_type;
  ModelSpec (*build_spec)(const Config&);
  bool is_multimodal = false;  ///< If true, `build_spec` reads text_config, and only the text model runs.
};

constexpr std::array kFamilies{
    Family{"deepseek_v2", build_deepseek_v2_spec},
    Family{"deepseek_v3", build_deepseek_v3_spec},
    Family{"falcon", build_falcon_spec},
    Family{"gemma3", build_gemma3_spec, true},
    Family{"gemma3_text", build_gemma3_spec},
    Family{"gemma4", build_gemma4_spec, true},
    Family{"gemma4_text", build_gemma4_spec},
    Family{"glm4_moe", build_glm4_moe_spec},
    Family{"gpt2", build_gpt2_spec},
    Family{"gpt_bigcode", build_gpt_bigcode_spec},
    Family{"gpt_neox", build_gpt_neox_spec},
    Family{"gpt_oss", build_gpt_oss_spec},
    Family{"granitemoe", build_granite_moe_spec},
    Family{"kimi_k2", build_deepseek_v3_spec},
    Family{"llama", build_llama_spec},
    Family{"minimax_m2", build_minimax_m2_spec},
    Family{"ministral3", build_ministral3_spec},
    Family{"mistral", build_mistral_spec},
    Family{"mistral3", build_mistral3_text_spec, true},
    Family{"mixtral", build_mixtral_spec},
    Family{"olmo2", build_olmo2_spec},
    Family{"phi3", build_phi3_spec},
    Family{"qwen2", build_qwen2_spec},
    Family{"qwen3", build_qwen3_spec},
    Family{"qwen3_5", build_qwen3_5_spec, true},
    Family{"qwen3_5_moe", build_qwen3_5_moe_spec, true},
    Family{"qwen3_5_moe_text", build_qwen3_5_moe_spec},
    Family{"qwen3_5_text", build_qwen3_5_spec},
    Family{"qwen3_moe", build_qwen3_moe_spec},
};

std::string_view format_as(const Family& family) { return family.model_type; }

const Family& find_family(const Config& config) {
  const bool is_variant = config.get<std::string>("model_type") == kVariantModelType;
  const Config section = is_variant ? config.get_section(kVariantSection) : config;
  const char* const key = is_variant ? "family" : "model_type";
  const auto* family = std::ranges::find(kFamilies, section.get<std::string>(key), &Family::model_type);
  if (family == kFamilies.end()) {
    section.throw_invalid_value(
        key, fmt::format("is an unknown architecture; supported are {}", fmt::join(kFamilies, ", ")));
  }
  return *family;
}

std::optional<DType> read_dtype(const Config& config) {
  const auto name = config.get("dtype", config.get<std::string>("torch_dtype", ""));
  return parse_torch_dtype(name);
}

void reject_unsupported_settings(const Config& config, const Family& family) {
  if (!config.get("is_causal", true)) {
    config.throw_invalid_value("is_causal", "is not supported; only causal models can be run");
  }
  if (config.has("attention_chunk_size")) config.throw_invalid_value("attention_chunk_size", "is not supported");
  if (config.has("per_layer_config") && family.build_spec != build_gemma4_spec) {
    config.throw_invalid_value("per_layer_config", "is not supported by this family");
  }
}

/// Adapts a text model with Llama's tensor names to the checkpoint of its multimodal wrapper.
void apply_multimodal_wrapper(const Config& wrapper_config, ModelSpec& model) {
  model.naming.optional_prefix = "language_model.";
  model.naming.unused_prefixes.append_range(std::array{"vision_tower.", "multi_modal_projector."});
  if (!wrapper_config.get("tie_word_embeddings", true)) {
    model.lm_head = make_vocab_parallel("lm_head", model.vocab_size, model.hidden_size);
    model.naming.aliases.clear();
  } else if (model.lm_head) {
    // Only the wrapper ties the LM head. As in transformers, a stored one is used even if it differs.
    model.naming.fallbacks["lm_head.weight"] = model.embedding.segments.front().tensor;
  }
}

void validate_head_size(const DecoderLayerSpec& layer) {
  const int head_size = layer.attention.heads.get_global_heads().key_size;
  // With a parallel residual, the MLP activations follow the attention output in one matrix, and must start aligned.
  const Index multiple = layer.has_parallel_residual ? kRowAlignment : 2;
  require(head_size % multiple == 0, "head size {} is unsupported: this model requires multiples of {}", head_size,
          multiple);
}

}  // namespace

ModelSpec read_model_spec(const std::filesystem::path& model_directory) {
  return read_model_spec(Config(model_directory / "config.json"));
}

ModelSpec read_model_spec(const Config& config) {
  const Family& family = find_family(config);
  const Config text_config = family.is_multimodal ? config.get_section("text_config") : config;
  reject_unsupported_settings(config, family);
  reject_unsupported_settings(text_config, family);
  ModelSpec model = family.build_spec(text_config);
  if (family.is_multimodal) apply_multimodal_wrapper(config, model);
  apply_variants(config, model);
  model.quantization = read_quantization_config(text_config.has("quantization_config") ? text_config : config);
  model.dtype = read_dtype(config).value_or(read_dtype(text_config).value_or(DType::f32));
  for (const DecoderLayerSpec& layer : model.layers) validate_head_size(layer);
  return model;
}

}  // namespace rankwise
