#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "core/finish_reason.hpp"
#include "core/range.hpp"
#include "engine/sampling/sampling_params.hpp"
#include "engine/speculation/drafter.hpp"
#include "kernels/ops/sampling_math.hpp"

namespace rankwise {

/// A token's log-probability, after biases, penalties and masks, but before temperature and filters.
struct Logprobs {
  struct TopLogprob {
    Token token = 0;
    double logprob = 0;
  };

  double logprob = 0;
  std::vector<TopLogprob> top_logprobs;  ///< The most probable tokens at its position, in descending order.
};

/// Requests each new token's logprobs, which are delivered just before the token.
struct LogprobsOptions {
  int top_count = 0;
  bool includes_prompt = false;  ///< Also reports every prompt token except the first.
  std::function<void(const Logprobs&)> on_logprobs;
};

/// Writes consecutive token masks: for the token after `completion`, and for the one after each of the `draft` tokens
/// that follow it. `completion` extends that of the previous call. `masks` initially allows every token.
using MaskFunction = std::function<void(std::span<const Token> completion, std::span<const Token> draft,
                                        std::span<std::uint32_t> masks)>;

/// Generates a completion of the prompt.
struct GenerateTask {
  Index max_tokens = 1;  ///< Generation also stops at the context length.
  SamplingParams sampling;
  std::vector<Token> stop_tokens;
  std::function<void(Token, FinishReason)> on_token;
  std::optional<LogprobsOptions> logprobs;
  Index min_tokens = 0;     ///< `stop_tokens` cannot be sampled until the completion has this many tokens.
  Drafter drafter;          ///< Used only by an engine that speculates. The default is `EngineConfig::speculation`'s.
  MaskFunction fill_masks;  ///< Optional. It runs while the device computes the logits.
};

/// Reports the next-token logits at each prompt position, in order.
struct LogitsTask {
  std::function<void(std::span<const float>)> on_row;
};

/// Reports the log-probability of each prompt token except the first, in order.
struct PromptLogprobsTask {
  std::function<void(double)> on_logprob;
};

/// A request's progress. The engine updates it before each callback, on the same thread.
struct RequestStats {
  std::optional<std::chrono::steady_clock::time_point> first_scheduled_time;
  Index cached_token_count = 0;    ///< Prompt tokens that came from the prefix cache.
  Index step_count = 0;            ///< Steps that generated tokens.
  Index accepted_token_count = 0;  ///< Draft tokens that equaled the model's samples.
};

struct Request {
  std::vector<Token> prompt;
  std::variant<GenerateTask, LogitsTask, PromptLogprobsTask> task;
  /// If set, only this many prompt tokens are prefilled; the others are decoded one at a time.
  std::optional<Index> max_prefill_length;
  /// For benchmarks: treats this many leading tokens as cached, whatever their pages contain.
  Index assumed_cached_length = 0;
  /// Cancels the request from any thread. No further callback runs, and the next step releases its pages.
  std::stop_token cancellation;
  /// If set, NaN or infinite logits fail only this request, with this call. Otherwise the error is thrown.
  std::function<void(std::string_view)> on_error;
  /// Requests with different namespaces never share prefix-cache pages.
  std::string cache_namespace;
  /// Such requests compute a common prefix of their prompts once, if they are in the batch at the same time.
  bool shares_prefill = false;
  std::shared_ptr<RequestStats> stats;  ///< Optional.

  bool needs_logprobs() const;
  /// Returns true if the request needs logits for every prompt token, not only the last.
  bool needs_all_logits() const;
  /// Returns the maximum number of positions that the model computes for this request.
  Index get_position_count(Index context_length) const;
  /// Throws if the request is invalid for a model with this `vocabulary_size` and `context_length`.
  void validate(Index vocabulary_size, Index context_length) const;
};

}  // namespace rankwise
