#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "chat/reasoning.hpp"
#include "chat/tool_call_parser.hpp"
#include "engine/request.hpp"
#include "generation/generation_request.hpp"
#include "generation/stop_matcher.hpp"
#include "generation/text_processor.hpp"

namespace rankwise {

/// A token with its logprobs. Token texts are decoded on demand, because they take more memory than ids.
struct TokenLogprobs {
  Token token = 0;
  Index text_offset = 0;             ///< In characters.
  std::optional<Logprobs> logprobs;  ///< Absent for the first token of a prompt.
  TextStream detokenizer;            ///< In its state before `token`.
};

/// A choice's output, or a consecutive part of it.
struct ChoiceOutput {
  std::string text;
  std::string reasoning;
  std::vector<ToolCall> tool_calls;
  std::vector<Token> tokens;  ///< The generated ones, including those of a stop token or stop string.
  std::vector<TokenLogprobs> logprobs;
  Index reasoning_token_count = 0;  ///< Of `tokens`, those that belong to the reasoning or its tags.
  FinishReason finish = FinishReason::none;
  std::uint64_t seed = 0;
  RequestStats stats;  ///< As of the last token.
  /// For each prompt token but the first, if requested. Only the first part of a prompt's first choice has them.
  std::vector<Logprobs> prompt_logprobs;

  void append(ChoiceOutput next);
  /// Returns the values in `logprobs`.
  std::vector<Logprobs> get_logprobs() const;
  bool is_finished() const { return finish != FinishReason::none; }
};

/// JSON has no infinity.
inline double clamp_logprob(double logprob) {
  constexpr double kMinLogprob = -9999;
  return std::max(logprob, kMinLogprob);
}

/// Returns OpenAI's `finish_reason` for a finished choice.
inline std::string_view get_finish_reason(FinishReason finish, bool has_tool_calls) {
  return finish == FinishReason::stop_token && has_tool_calls ? "tool_calls" : to_string(finish);
}

/// Turns one choice's token ids into text, reasoning, tool calls and text offsets, and finds its stop strings. Stop
/// strings apply to the text, not to the reasoning or the calls.
class OutputParser {
 public:
  /// `processor` and `request` must outlive the parser.
  OutputParser(const TextProcessor& processor, const GenerationRequest& request, const Prompt& prompt);

  /// Returns the output that `token` determines. `finish` is the engine's; a stop string also finishes the output.
  ChoiceOutput parse_token(Token token, FinishReason finish, std::optional<Logprobs> logprobs = {});

 private:
  void append_text(std::string_view text, ChoiceOutput& output);
  void append_special_token(std::string_view token_text, ChoiceOutput& output);
  void append_parts(const ReasoningSplitter::Parts& parts, ChoiceOutput& output);
  void append_parts(ToolCallParser::Parts parts, ChoiceOutput& output);
  bool is_outside_reasoning() const { return !splitter_ || splitter_->is_outside_reasoning(); }

  const GenerationRequest& request_;
  const ToolFormat* tool_format_;
  TextStream detokenizer_;
  std::optional<ReasoningSplitter> splitter_;
  std::optional<ToolCallParser> tool_parser_;
  StopMatcher stop_matcher_;
  Index text_offset_ = 0;
  Index token_count_ = 0;
};

/// Returns the text of the prompt's last tokens, including that of special tokens.
std::string decode_prompt_suffix(const Tokenizer* tokenizer, std::span<const Token> prompt);

/// Returns the echo of `prompt`. `logprobs`, if given, has an element for each token but the first. A choice's own text
/// offsets start at zero, so add the echo's character count to them.
ChoiceOutput parse_prompt(const Tokenizer* tokenizer, const Prompt& prompt,
                          std::optional<std::vector<Logprobs>> logprobs);

}  // namespace rankwise
