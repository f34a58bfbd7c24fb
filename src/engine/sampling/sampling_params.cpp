#include "engine/sampling/sampling_params.hpp"

#include <cmath>

#include "loader/config.hpp"

namespace rankwise {
namespace {

void reject_unsupported_settings(const Config& config) {
  const auto reject_setting = [&](const char* key) {
    config.throw_invalid_value(
        key, "is not implemented; give --no-model-defaults to take no sampling settings from this file");
  };
  for (const char* key :
       {"encoder_repetition_penalty", "typical_p", "num_beams", "num_beam_groups", "guidance_scale"}) {
    if (config.get<double>(key, 1) != 1) reject_setting(key);
  }
  for (const char* key : {"top_h", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "no_repeat_ngram_size",
                          "min_length", "min_new_tokens"}) {
    if (config.get<double>(key, 0) != 0) reject_setting(key);
  }
  for (const char* key : {"bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "stop_strings",
                          "forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty",
                          "dola_layers", "watermarking_config"}) {
    if (!config.is_empty(key)) reject_setting(key);
  }
}

}  // namespace

void SamplingParams::validate(Index vocabulary_size) const {
  require(std::isfinite(temperature) && temperature >= 0, "temperature must be 0 or more, not {}", temperature);
  require(top_k >= 0, "top-k must be 0 (off) or more, not {}", top_k);
  require(top_p > 0 && top_p <= 1, "top-p must be above 0 and at most 1, not {}", top_p);
  require(min_p >= 0 && min_p <= 1, "min-p must be from 0 to 1, not {}", min_p);
  require(std::isnormal(repetition_penalty) && repetition_penalty > 0, "the repetition penalty must be above 0, not {}",
          repetition_penalty);
  for (const float penalty : {presence_penalty, frequency_penalty}) {
    require(std::abs(penalty) <= kMaxPenalty, "presence and frequency penalties must be from -{0} to {0}, not {1}",
            kMaxPenalty, penalty);
  }
  for (const auto& [token, bias] : biases) {
    require(token >= 0 && token < vocabulary_size, "token {} has a bias, but the model's ids run from 0 to {}", token,
            vocabulary_size - 1);
    require(std::abs(bias) <= kMaxBias, "a bias must be from -{0} to {0}, not {1}", kMaxBias, bias);
  }
}

SamplingParams SamplingOverrides::apply_to(SamplingParams base) const {
  const auto apply_override = [](const auto& value, auto& setting) { setting = value.value_or(setting); };
  apply_override(temperature, base.temperature);
  apply_override(top_k, base.top_k);
  apply_override(top_p, base.top_p);
  apply_override(seed, base.seed);
  apply_override(min_p, base.min_p);
  apply_override(repetition_penalty, base.repetition_penalty);
  apply_override(presence_penalty, base.presence_penalty);
  apply_override(frequency_penalty, base.frequency_penalty);
  return base;
}

SamplingOverrides read_model_defaults(const std::filesystem::path& model_directory) {
  const std::filesystem::path path = model_directory / "generation_config.json";
  if (!std::filesystem::exists(path)) return {};
  const Config config(path);
  reject_unsupported_settings(config);
  SamplingOverrides model_defaults;
  const auto validate = [&](const char* key) {
    try {
      model_defaults.apply_to({}).validate(0);
    } catch (const Error& error) {
      config.throw_invalid_value(key, fmt::format("is out of range: {}", error.what()));
    }
  };
  for (const auto& [key, member] : kFloatSettings) {
    model_defaults.*member = config.find<double>(key);
    validate(key);
  }
  model_defaults.top_k = config.find<int>("top_k");
  if (model_defaults.top_k == -1) model_defaults.top_k = 0;  // vLLM's value for "off".
  validate("top_k");
  if (const auto do_sample = config.find<bool>("do_sample")) {
    model_defaults.temperature = *do_sample ? model_defaults.temperature.value_or(1) : 0;
  }
  return model_defaults;
}

}  // namespace rankwise
