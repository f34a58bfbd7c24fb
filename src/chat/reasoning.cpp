#include "chat/reasoning.hpp"

#include <algorithm>
#include <utility>

namespace rankwise {
namespace {

constexpr std::string_view kWhitespace = " \t\r\n";

std::string_view strip_leading_whitespace(std::string_view text) {
  return text.substr(std::min(text.size(), text.find_first_not_of(kWhitespace)));
}

std::string_view strip_trailing_whitespace(std::string_view text) {
  return text.substr(0, text.find_last_not_of(kWhitespace) + 1);
}

/// Removes a suffix that could be the start of `tag`.
std::string_view strip_partial_tag(std::string_view text, std::string_view tag) {
  const std::size_t start = text.rfind(tag.front());
  return start != std::string_view::npos && tag.starts_with(text.substr(start)) ? text.substr(0, start) : text;
}

bool is_opening_tag_prefix(std::string_view text) {
  return std::ranges::any_of(kReasoningTags, [&](const ReasoningTags& tags) { return tags.opening.starts_with(text); });
}

}  // namespace

bool is_reasoning_token(std::string_view token_text) {
  return is_opening_tag_prefix(token_text) ||
         std::ranges::contains(kReasoningTags, token_text, &ReasoningTags::closing);
}

ReasoningSplitter::ReasoningSplitter(std::string_view prompt_suffix) {
  for (const ReasoningTags& tags : kReasoningTags) {
    if (strip_trailing_whitespace(prompt_suffix).ends_with(tags.opening)) begin_reasoning(tags);
  }
}

void ReasoningSplitter::begin_reasoning(const ReasoningTags& tags) {
  state_ = State::before_reasoning;
  closing_tag_ = tags.closing;
}

ReasoningSplitter::Parts ReasoningSplitter::push(std::string_view text) {
  buffer_ += text;
  std::string_view remaining = buffer_;
  Parts parts;
  if (state_ == State::undecided) {
    const std::string_view start = strip_leading_whitespace(remaining);
    if (!is_opening_tag_prefix(start)) state_ = State::answer;
    for (const ReasoningTags& tags : kReasoningTags) {
      if (!start.starts_with(tags.opening)) continue;
      remaining = start.substr(tags.opening.size());
      begin_reasoning(tags);
    }
  }
  if (state_ == State::before_reasoning && !(remaining = strip_leading_whitespace(remaining)).empty()) {
    state_ = State::reasoning;
  }
  if (state_ == State::reasoning) {
    const std::size_t end = remaining.find(closing_tag_);
    const bool is_closed = end != std::string_view::npos;
    parts.reasoning =
        strip_trailing_whitespace(is_closed ? remaining.substr(0, end) : strip_partial_tag(remaining, closing_tag_));
    remaining.remove_prefix(is_closed ? end + closing_tag_.size() : parts.reasoning.size());
    if (is_closed) state_ = State::before_answer;
  }
  if (state_ == State::before_answer && !(remaining = strip_leading_whitespace(remaining)).empty()) {
    state_ = State::answer;
  }
  if (state_ == State::answer) parts.answer = std::exchange(remaining, {});
  buffer_.erase(0, buffer_.size() - remaining.size());
  return parts;
}

ReasoningSplitter::Parts ReasoningSplitter::push_special_token(std::string_view token_text) {
  if (!is_outside_reasoning()) return token_text == closing_tag_ ? push(token_text) : Parts{};
  if (state_ != State::undecided || token_text.empty()) return {};
  if (is_opening_tag_prefix(token_text) && strip_leading_whitespace(buffer_).empty()) return push(token_text);
  // Buffered text precedes the token, so it cannot be the start of a tag.
  if (!buffer_.empty()) state_ = State::answer;
  return push({});
}

ReasoningSplitter::Parts ReasoningSplitter::finish() {
  const std::string remaining = std::exchange(buffer_, {});
  return state_ == State::reasoning ? Parts{.reasoning = std::string(strip_trailing_whitespace(remaining))}
                                    : Parts{.answer = remaining};
}

}  // namespace rankwise
