#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace rankwise {

struct ReasoningTags {
  std::string_view opening;
  std::string_view closing;
};

/// The second pair is Gemma 4's, whose opening tag is a special token and a word.
inline constexpr std::array<ReasoningTags, 2> kReasoningTags{
    {{"<think>", "</think>"}, {"<|channel>thought", "<channel|>"}}};

/// Returns true if the special token `token_text` is a closing tag, or starts an opening tag.
bool is_reasoning_token(std::string_view token_text);

/// Separates a streamed reply's opening reasoning from its answer. The tags and the whitespace around them are
/// removed. A reply that does not open with a tag is all answer, unchanged.
class ReasoningSplitter {
 public:
  struct Parts {
    std::string reasoning;
    std::string answer;
  };

  /// The reply starts inside its reasoning if `prompt_suffix` ends with an opening tag.
  explicit ReasoningSplitter(std::string_view prompt_suffix);

  /// Returns the output that `text` determines. A possible start of a tag is buffered.
  Parts push(std::string_view text);
  /// A special token may be a tag, and otherwise adds no text.
  Parts push_special_token(std::string_view token_text);
  /// Returns the buffered text.
  Parts finish();

  bool is_outside_reasoning() const { return state_ != State::before_reasoning && state_ != State::reasoning; }
  /// Returns the tag that ends the current reasoning, or an empty view before any reasoning.
  std::string_view get_closing_tag() const { return closing_tag_; }

 private:
  enum class State : std::uint8_t { undecided, before_reasoning, reasoning, before_answer, answer };

  void begin_reasoning(const ReasoningTags& tags);

  State state_ = State::undecided;
  std::string_view closing_tag_;
  std::string buffer_;
};

}  // namespace rankwise
