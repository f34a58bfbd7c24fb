#include "generation/stop_matcher.hpp"

#include <algorithm>

namespace rankwise {

void StopMatcher::append_text(std::string_view text) {
  buffer_ += text;
  byte_kinds_.resize(buffer_.size(), ByteKind::text);
}

void StopMatcher::append_special_token(std::string_view token_text) {
  const auto contains_token = [&](const std::string& stop_string) { return stop_string.contains(token_text); };
  if (token_text.empty() || std::ranges::none_of(stop_strings_, contains_token)) return;
  buffer_ += token_text;
  byte_kinds_.push_back(ByteKind::special_start);
  byte_kinds_.resize(buffer_.size(), ByteKind::special_continuation);
}

std::string StopMatcher::take_text(bool is_final) {
  std::size_t end = buffer_.size();
  for (std::size_t start = 0; start < buffer_.size() && !has_matched_; ++start) {
    if (!is_boundary(start)) continue;
    const std::string_view suffix = std::string_view(buffer_).substr(start);
    for (const std::string& stop_string : stop_strings_) {
      if (stop_string.empty()) continue;
      const std::size_t match_end = start + stop_string.size();
      if (match_end > ignored_length_ && suffix.starts_with(stop_string) && is_boundary(match_end)) {
        has_matched_ = true;
        end = includes_match_ ? match_end : start;
        break;
      }
      if (!is_final && stop_string.starts_with(suffix)) end = std::min(end, start);
    }
  }
  std::string text;
  for (std::size_t i = 0; i < end; ++i) {
    if (byte_kinds_[i] == ByteKind::text) text += buffer_[i];
  }
  buffer_.erase(0, end);
  ignored_length_ -= std::min(ignored_length_, end);
  byte_kinds_.erase(byte_kinds_.begin(), byte_kinds_.end() - std::ssize(buffer_));
  return text;
}

bool StopMatcher::is_boundary(std::size_t offset) const {
  return offset == buffer_.size() || byte_kinds_[offset] != ByteKind::special_continuation;
}

}  // namespace rankwise
