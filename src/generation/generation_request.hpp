#pragma once

#include <algorithm>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/json.hpp"
#include "engine/sampling/sampling_params.hpp"
#include "generation/output_format.hpp"

namespace rankwise {

inline constexpr Index kUnlimitedTokens = std::numeric_limits<Token>::max();

/// Generated seeds are at most this, so that every JSON reader keeps them exact.
inline constexpr std::uint64_t kMaxGeneratedSeed = (std::uint64_t{1} << 53) - 1;

struct Grammar;

/// What a grammar enforces about a reply's tool calls.
enum class CallConstraint : std::uint8_t {
  none,
  optional,  ///< Any call is well-formed.
  required,  ///< The reply consists of well-formed calls.
};

struct Prompt {
  std::vector<Token> tokens;
  std::optional<std::string> text;  ///< The caller's text, kept only for `echo`.
};

/// A request from `generate`, `chat`, `serve` or the library: `sample_count` choices for each prompt.
struct GenerationRequest {
  std::vector<Prompt> prompts;
  Index sample_count = 1;
  /// The prompts come from the chat template. A reply is then decoded without its prompt, ends at the tokenizer's EOS
  /// token too, and has its reasoning separated.
  bool is_chat = false;
  bool continues_message = false;       ///< The reply continues the last message, so it is decoded after its prompt.
  Index max_tokens = kUnlimitedTokens;  ///< Zero only scores the prompt.
  Index min_tokens = 0;        ///< No stop token is sampled, and no stop string matches, within this many tokens.
  SamplingOverrides sampling;  ///< Greedy without a temperature. Without a seed, each choice gets a random one.
  TokenBiases logit_bias;
  std::vector<std::string> stop_strings;
  std::vector<Token> stop_tokens;  ///< In addition to the model's. `ignore_eos` does not affect them.
  bool ignore_eos = false;
  bool includes_stop_text = false;  ///< The text ends after its stop string or stop token.
  bool skips_special_tokens = true;
  std::optional<int> top_logprob_count;  ///< If set, tokens have logprobs, with this many of the most probable tokens.
  std::optional<int> prompt_top_logprob_count;  ///< The same, for the prompt's tokens.
  bool echo = false;
  bool returns_token_ids = false;
  Json tools;  ///< The tools whose calls are parsed from a reply, in OpenAI's format, or null.
  bool allows_parallel_calls = true;
  CallConstraint call_constraint = CallConstraint::none;
  std::optional<OutputFormat> output_format;
  std::shared_ptr<const Grammar> grammar;  ///< Of those two. `TextProcessor::prepare_request` compiles it.
  std::string cache_namespace;

  /// Choices are numbered prompt by prompt.
  Index get_choice_count() const { return sample_count * std::ssize(prompts); }
  const Prompt& get_prompt(Index choice_index) const { return prompts[choice_index / sample_count]; }
  bool is_constrained() const { return output_format || call_constraint != CallConstraint::none; }
  bool needs_prompt_logprobs() const { return prompt_top_logprob_count || (echo && top_logprob_count); }
  /// See `Request::shares_prefill`.
  bool shares_prefill() const { return sample_count > 1 || needs_prompt_logprobs(); }
  /// Returns true if the response has the prompt's text, token ids or logprobs.
  bool returns_prompt() const { return echo || returns_token_ids || prompt_top_logprob_count; }
  int get_max_top_logprob_count() const {
    return std::max(top_logprob_count.value_or(0), prompt_top_logprob_count.value_or(0));
  }
};

/// Returns `overrides`, with each unset parameter taken from `defaults`.
SamplingOverrides merge_sampling(SamplingOverrides overrides, const SamplingOverrides& defaults);

/// The command line's rule: like `merge_sampling`, but if `defaults` is greedy, a filter or a seed in `overrides`
/// implies temperature 1.
SamplingOverrides merge_sampling_flags(SamplingOverrides overrides, const SamplingOverrides& defaults = {});

/// Returns the engine's parameters, with a random seed if there is none. Their ranges are `SamplingParams::validate`'s,
/// plus two conventions of other servers: top_k=-1 is off, and top_p=0 keeps the most probable token.
SamplingParams resolve_sampling(const SamplingOverrides& settings);

}  // namespace rankwise
