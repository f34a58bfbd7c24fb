#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <utility>
#include <vector>

#include "core/range.hpp"

namespace rankwise {

using TokenBiases = std::vector<std::pair<Token, float>>;

/// Biases apply first, then the penalties, temperature, top-k, top-p and min-p. A sample depends only on the seed,
/// the position and the logits.
struct SamplingParams {
  static constexpr float kMaxPenalty = 2;  ///< Bounds |presence| and |frequency|. Both limits are OpenAI's.
  static constexpr float kMaxBias = 100;

  float temperature = 0;  ///< Zero is greedy.
  int top_k = 0;          ///< Zero is off.
  float top_p = 1;
  std::uint64_t seed = 0;
  float min_p = 0;               ///< Keeps tokens with at least this fraction of the maximum probability.
  float repetition_penalty = 1;  ///< Applies to every token in the prompt or the completion.
  float presence_penalty = 0;    ///< Subtracted from the logit of each token in the completion.
  float frequency_penalty = 0;   ///< Subtracted once for each occurrence in the completion.
  TokenBiases biases;            ///< Added to logits.

  /// Throws if a parameter is out of range.
  void validate(Index vocabulary_size) const;
};

/// Explicitly specified parameters, from flags, a request, or generation_config.json.
struct SamplingOverrides {
  std::optional<float> temperature;
  std::optional<int> top_k;
  std::optional<float> top_p;
  std::optional<std::uint64_t> seed;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
  std::optional<float> presence_penalty;
  std::optional<float> frequency_penalty;

  /// Returns `base` with each specified parameter replaced.
  SamplingParams apply_to(SamplingParams base) const;
};

/// The keys of the floating-point parameters, in generation_config.json and in requests.
inline constexpr auto kFloatSettings = std::to_array<std::pair<const char*, std::optional<float> SamplingOverrides::*>>(
    {{"temperature", &SamplingOverrides::temperature},
     {"top_p", &SamplingOverrides::top_p},
     {"min_p", &SamplingOverrides::min_p},
     {"repetition_penalty", &SamplingOverrides::repetition_penalty},
     {"presence_penalty", &SamplingOverrides::presence_penalty},
     {"frequency_penalty", &SamplingOverrides::frequency_penalty}});

/// Reads the defaults in generation_config.json, if it exists. Throws on an unsupported setting that affects output.
SamplingOverrides read_model_defaults(const std::filesystem::path& model_directory);

}  // namespace rankwise
