#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/range.hpp"
#include "text/flat_table.hpp"

namespace rankwise {

inline constexpr Token kNoToken = -1;

/// A bidirectional map between token ids and token texts.
class Vocabulary {
 public:
  /// `token_texts` is indexed by token id, and has an empty string for each unused id.
  explicit Vocabulary(std::vector<std::string> token_texts)
      : token_texts_(std::move(token_texts)), index_(token_texts_.size()) {
    for (Token token = 0; token < std::ssize(token_texts_); ++token) {
      const std::string_view text = get_token_text(token);
      if (!text.empty()) index_.find(hash(text), make_matcher(text)).token = token;
    }
  }

  /// Returns an empty string for an unused id.
  std::string_view get_token_text(Token token) const {
    return token >= 0 && token < std::ssize(token_texts_) ? token_texts_[token] : std::string_view();
  }
  /// Returns kNoToken if `text` is not in the vocabulary.
  Token find(std::string_view text) const { return index_.find(hash(text), make_matcher(text)).token; }

 private:
  struct Slot {
    Token token = kNoToken;
    bool empty() const { return token == kNoToken; }
  };
  struct TextMatcher {
    const Vocabulary* vocabulary;
    std::string_view text;
    bool operator()(Slot slot) const { return vocabulary->token_texts_[slot.token] == text; }
  };

  static std::size_t hash(std::string_view text) { return std::hash<std::string_view>{}(text); }
  TextMatcher make_matcher(std::string_view text) const { return {this, text}; }

  std::vector<std::string> token_texts_;
  FlatTable<Slot> index_;
};

}  // namespace rankwise
