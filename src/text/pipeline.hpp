#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/added_tokens.hpp"
#include "text/bpe.hpp"

namespace rankwise {

struct TextSpan {
  std::string_view text;  ///< Never empty.
  bool starts_input = false;

  /// `part` must be a substring of `text`.
  TextSpan get_subspan(std::string_view part) const { return {part, starts_input && part.data() == text.data()}; }
};

using SpanSink = std::function<void(TextSpan)>;

/// Rewrites text before it is split.
using Normalizer = std::function<void(std::string& text)>;
/// Splits or rewrites `span`, and passes each result to `next`.
using PreTokenizer = std::function<void(TextSpan span, const SpanSink& next)>;
/// Converts one token's vocabulary text to its bytes.
using Decoder = std::function<void(std::string& token_text, bool starts_output)>;

/// The special tokens that the post-processor adds before and after a text.
struct SpecialTokenFrame {
  std::vector<Token> before;
  std::vector<Token> after;
};

/// The stages of a tokenizer.json, in order of application.
struct TextPipeline {
  AddedTokens raw_tokens;
  std::vector<Normalizer> normalizers;
  AddedTokens normalized_tokens;
  std::vector<PreTokenizer> pre_tokenizers;
  Bpe model;
  SpecialTokenFrame frame;
  std::optional<Token> eos_token;

  std::unordered_map<Token, std::string> added_token_texts;  ///< Empty for special tokens.
  std::unordered_map<Token, std::string> special_token_texts;
  std::vector<Decoder> decoders;

  std::string apply_normalizers(std::string_view text) const {
    std::string result(text);
    for (const Normalizer& normalizer : normalizers) normalizer(result);
    return result;
  }
};

/// Reads a tokenizer.json or a tiktoken.model, and applies the tokenizer_config.json in the same directory.
TextPipeline read_pipeline(const std::filesystem::path& path);

}  // namespace rankwise
