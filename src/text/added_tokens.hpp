#pragma once

#include <bitset>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "core/range.hpp"

namespace rankwise {

/// A string that is always tokenized as one token, such as `<|im_start|>`.
struct AddedToken {
  std::string content;
  Token token = 0;
  bool single_word = false;  ///< Matches only where no letter, digit or underscore is adjacent.
  bool strip_left = false;   ///< Consumes the preceding whitespace.
  bool strip_right = false;
  bool special = false;
};

/// One flag per byte of a text, or empty if no byte is quoted. Special tokens never match quoted bytes.
using QuotedMask = std::span<const std::uint8_t>;

/// Removes the trailing whitespace that a `strip_left` token would consume. `text` must be UTF-8.
std::string_view trim_right(std::string_view text);

/// Finds added tokens in text, by leftmost-longest matching.
class AddedTokens {
 public:
  void add(AddedToken token);
  bool has_special() const { return has_special_; }

  /// Calls `on_token` for each added token in `text` and `on_text` for the text between them, in order.
  void split(std::string_view text, QuotedMask quoted, const std::function<void(Token)>& on_token,
             const std::function<void(std::string_view)>& on_text) const;

 private:
  const AddedToken* find_longest_match(std::string_view text, QuotedMask quoted, std::size_t start) const;

  // A trie whose root is node 0.
  std::vector<std::optional<AddedToken>> nodes_ = {std::nullopt};
  std::unordered_map<std::size_t, std::size_t> children_;  ///< Keyed by 256 * node + byte.
  std::bitset<256> first_bytes_;
  bool has_special_ = false;
};

}  // namespace rankwise
