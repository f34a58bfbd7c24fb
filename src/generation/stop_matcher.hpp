#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace rankwise {

/// Truncates a streamed text before its first stop string.
///
/// Special tokens are never part of the output. One whose text occurs in a stop string is matched as a whole.
class StopMatcher {
 public:
  /// `stop_strings` must outlive the matcher. Empty ones are ignored.
  /// With `includes_match`, the text is truncated after the stop string instead.
  StopMatcher(std::span<const std::string> stop_strings, bool includes_match)
      : stop_strings_(stop_strings), includes_match_(includes_match) {}

  void append_text(std::string_view text);
  void append_special_token(std::string_view token_text);

  /// Only stop strings that end in text appended later will match.
  void ignore_complete_matches() { ignored_length_ = buffer_.size(); }

  /// Removes and returns the text that cannot be part of a stop string. With `is_final`, no more text will follow.
  std::string take_text(bool is_final);
  /// Returns true once `take_text` has found a stop string. Nothing may be appended afterwards.
  bool has_matched() const { return has_matched_; }

 private:
  enum class ByteKind : std::uint8_t { text, special_start, special_continuation };

  bool is_boundary(std::size_t offset) const;

  std::span<const std::string> stop_strings_;
  bool includes_match_;
  std::string buffer_;
  std::size_t ignored_length_ = 0;
  std::vector<ByteKind> byte_kinds_;  ///< One for each byte of `buffer_`.
  bool has_matched_ = false;
};

}  // namespace rankwise
