#pragma once

#include <array>
#include <bitset>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/flat_table.hpp"
#include "text/vocabulary.hpp"

namespace rankwise {

/// Byte-pair encoding: splits a word into characters, and repeatedly merges the adjacent pair with the lowest rank.
class Bpe {
 public:
  struct Options {
    std::optional<std::string> unknown_token;  ///< Without one, a character that has no token is dropped.
    bool fuse_unknown = false;                 ///< Consecutive unknown characters become one token.
    bool byte_fallback = false;                ///< An unknown character is encoded as `<0xAB>` tokens.
    bool ignore_merges = false;                ///< A word that is in the vocabulary is not split.
    bool ranks_by_result = false;              ///< A merge's rank is the id of its result, as in tiktoken.
  };

  /// Working memory that successive words reuse.
  class Scratch {
    friend class Bpe;
    struct Symbol {
      Token token;
      std::int32_t previous;
      std::int32_t next;
      std::int32_t rank;  ///< The rank of the merge with the next symbol.
      Token merged;
    };
    std::vector<Symbol> symbols_;
    std::vector<std::uint64_t> queue_;  ///< A min-heap, ordered by rank and then by position.
  };

  /// `merges` alternates each pair's left and right token text, in order of rank.
  Bpe(Vocabulary vocabulary, std::span<const std::string> merges, const Options& options);

  const Vocabulary& get_vocabulary() const { return vocabulary_; }

  /// Appends the tokens of `word`. Returns false, leaving `tokens` incomplete, as soon as `tokens.size()` is certain to
  /// exceed `max_token_count`.
  bool encode(std::string_view word, std::size_t max_token_count, std::vector<Token>& tokens, Scratch& scratch) const;

 private:
  static constexpr std::int32_t kNone = -1;

  struct Merge {
    Token left = kNoToken;
    Token right = kNoToken;
    Token result = kNoToken;
    std::int32_t rank = kNone;
    bool empty() const { return rank == kNone; }
  };

  void append_characters(std::string_view word, std::vector<Token>& tokens) const;
  void apply_merges(std::span<const Token> tokens, Scratch& scratch) const;
  std::size_t get_boundary_key(Token left, Token right) const;

  Vocabulary vocabulary_;
  FlatTable<Merge> merges_;
  std::bitset<1 << 16> mergeable_boundaries_;  ///< The byte pairs that occur at the boundary of a merge.
  std::array<Token, 256> byte_tokens_{};
  std::size_t max_merged_length_ = 1;  ///< In bytes, so it also bounds the number of symbols in a token.
  Token unknown_token_ = kNoToken;
  bool fuse_unknown_;
  bool ignore_merges_;
};

}  // namespace rankwise
