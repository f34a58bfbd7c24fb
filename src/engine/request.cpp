#include "engine/request.hpp"

#include "core/error.hpp"

namespace rankwise {

bool Request::needs_logprobs() const {
  const auto* generate = std::get_if<GenerateTask>(&task);
  return generate != nullptr ? generate->logprobs.has_value() : std::holds_alternative<PromptLogprobsTask>(task);
}

bool Request::needs_all_logits() const {
  const auto* generate = std::get_if<GenerateTask>(&task);
  return generate == nullptr || (generate->logprobs && generate->logprobs->includes_prompt);
}

Index Request::get_position_count(Index context_length) const {
  if (const auto* generate = std::get_if<GenerateTask>(&task)) {
    return std::min(context_length, std::ssize(prompt) + std::min(generate->max_tokens, context_length) - 1);
  }
  return std::ssize(prompt) - (std::holds_alternative<PromptLogprobsTask>(task) ? 1 : 0);
}

void Request::validate(Index vocabulary_size, Index context_length) const {
  require(!prompt.empty(), "the prompt has no tokens");
  require(std::ssize(prompt) <= context_length,
          "the prompt has {} tokens, but the context holds {}; shorten it, or raise --max-context if it is set",
          prompt.size(), context_length);
  for (const Token token : prompt) {
    require(token >= 0 && token < vocabulary_size, "token {} is out of range; the model's ids run from 0 to {}", token,
            vocabulary_size - 1);
  }
  if (const auto* generate = std::get_if<GenerateTask>(&task)) {
    require(generate->max_tokens > 0, "the number of new tokens must be positive, not {}", generate->max_tokens);
    require(generate->min_tokens >= 0, "min_tokens must be 0 or more, not {}", generate->min_tokens);
    generate->sampling.validate(vocabulary_size);
    const int top_count = generate->logprobs ? generate->logprobs->top_count : 0;
    require(top_count >= 0 && top_count <= kMaxTopLogprobs, "the number of top logprobs must be from 0 to {}, not {}",
            kMaxTopLogprobs, top_count);
  }
  require(assumed_cached_length < get_position_count(context_length),
          "prompt_token_count={} is too small: scoring requires at least 2 tokens", prompt.size());
}

}  // namespace rankwise
