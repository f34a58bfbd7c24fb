#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/error.hpp"
#include "core/range.hpp"

namespace rankwise {

struct TextPipeline;

/// Text with quoted (untrusted) ranges, in which the text of a special token is tokenized as ordinary text.
struct QuotingText {
  std::string text;
  std::vector<std::uint8_t> quoted;  ///< One flag per byte of `text`.
};

inline constexpr Index kNoTokenLimit = std::numeric_limits<Index>::max();

/// Thrown by `Tokenizer::encode` if the text has more than `max_token_count` tokens.
class TokenLimitError : public Error {
 public:
  explicit TokenLimitError(Index max_token_count)
      : Error(fmt::format("the text has more than {} tokens; shorten it", max_token_count)) {}
};

/// A model's tokenizer.json and tokenizer_config.json: byte-level BPE, or SentencePiece-style BPE with byte fallback.
/// Thread-safe.
class Tokenizer {
 public:
  /// Throws an error that names any component or setting that it does not implement.
  explicit Tokenizer(const std::filesystem::path& model_directory);
  Tokenizer(Tokenizer&&) noexcept;
  Tokenizer& operator=(Tokenizer&&) noexcept;
  ~Tokenizer();

  /// `text` must be UTF-8. `add_special_tokens` adds what the model expects around a text, such as its BOS token.
  /// Throws `TokenLimitError` if the result would exceed `max_token_count`; it then tokenizes only a prefix of `text`.
  std::vector<Token> encode(std::string_view text, bool add_special_tokens = true,
                            Index max_token_count = kNoTokenLimit) const;
  /// Adds no special tokens around the text.
  std::vector<Token> encode(const QuotingText& text, Index max_token_count = kNoTokenLimit) const;

  /// Returns the `eos_token` of tokenizer_config.json, which ends a completion as the model's `eos_token_id` does.
  std::optional<Token> get_eos_token() const;

  /// Returns valid UTF-8. Special tokens and unused ids produce no text.
  std::string decode(std::span<const Token> tokens) const;

 private:
  friend class TextStream;

  std::unique_ptr<const TextPipeline> pipeline_;
};

struct DecodedToken {
  std::string bytes;  ///< The token's raw bytes, which need not be UTF-8. Empty for an unused id.
  bool is_special = false;
  std::string text;  ///< The UTF-8 characters that the token completes. Empty for a special token.
};

/// Incrementally decodes the continuation of a prompt, in complete UTF-8 characters. The tokenizer must outlive it.
/// It is cheap to copy, and a copy decodes other tokens at the same position.
class TextStream {
 public:
  TextStream(const Tokenizer& tokenizer, std::span<const Token> prompt) : TextStream(&tokenizer, prompt) {}
  /// If `tokenizer` is null, no token has text.
  explicit TextStream(const Tokenizer* tokenizer, std::span<const Token> prompt = {});

  DecodedToken decode_token(Token token);
  /// Returns the characters that `token` completes, which may be none.
  std::string push(Token token) { return decode_token(token).text; }
  /// Ends the text. Returns U+FFFD if its last character is incomplete, and otherwise an empty string.
  std::string finish();

 private:
  const TextPipeline* pipeline_;
  bool starts_output_ = true;
  std::string incomplete_character_;
};

}  // namespace rankwise
