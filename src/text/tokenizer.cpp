#include "text/tokenizer.hpp"

#include <algorithm>
#include <utility>

#include "core/error.hpp"
#include "text/pipeline.hpp"
#include "text/tiktoken.hpp"
#include "text/unicode.hpp"

namespace rankwise {
namespace {

std::filesystem::path find_tokenizer_file(const std::filesystem::path& directory) {
  std::filesystem::path file = directory / "tokenizer.json";
  if (!std::filesystem::exists(file) && std::filesystem::exists(directory / kTiktokenFile))
    return directory / kTiktokenFile;
  require(std::filesystem::exists(file),
          "{} has no tokenizer.json; save one there with transformers' AutoTokenizer, or give token ids with --tokens",
          directory.string());
  return file;
}

/// Returns a sink that applies `steps` to each span, and passes the resulting words to `last`.
SpanSink chain_pre_tokenizers(std::span<const PreTokenizer> steps, SpanSink last) {
  if (steps.empty()) return last;
  return [&step = steps.front(), next = chain_pre_tokenizers(steps.subspan(1), std::move(last))](TextSpan span) {
    step(span, next);
  };
}

/// Maps the quoted mask of `raw` to its normalized text, by normalizing each run of equal flags to find its length.
std::vector<std::uint8_t> normalize_quoted_mask(const TextPipeline& pipeline, std::string_view raw, QuotedMask quoted,
                                                std::size_t normalized_size) {
  const std::string sentinel = "|";  // Absorbs any prefix that a normalizer adds to the start of a text.
  const std::size_t sentinel_size = pipeline.apply_normalizers(sentinel).size();
  std::vector<std::uint8_t> flags;
  for (std::size_t begin = 0, end = 0; begin < raw.size(); begin = end) {
    while (end < raw.size() && quoted[end] == quoted[begin]) ++end;
    const std::string run(raw.substr(begin, end - begin));
    const std::size_t size = pipeline.apply_normalizers(begin == 0 ? run : sentinel + run).size();
    flags.insert(flags.end(), size - std::min(size, begin == 0 ? 0 : sentinel_size), quoted[begin]);
  }
  require(flags.size() == normalized_size,
          "the tokenizer merges a message's first or last character with the template");
  return flags;
}

/// Tokenizes `text`, which is UTF-8. Throws `limit_error` as soon as the token count exceeds `max_token_count`.
std::vector<Token> run_pipeline(const TextPipeline& pipeline, std::string_view text, QuotedMask quoted,
                                std::size_t max_token_count, const TokenLimitError& limit_error) {
  std::vector<Token> tokens;
  Bpe::Scratch scratch;
  const auto on_token = [&](Token token) {
    if (tokens.size() >= max_token_count) throw TokenLimitError(limit_error);
    tokens.push_back(token);
  };
  const SpanSink on_span = chain_pre_tokenizers(pipeline.pre_tokenizers, [&](TextSpan word) {
    if (!pipeline.model.encode(word.text, max_token_count, tokens, scratch)) throw TokenLimitError(limit_error);
  });

  pipeline.raw_tokens.split(text, quoted, on_token, [&](std::string_view raw) {
    const std::string normalized = pipeline.apply_normalizers(raw);
    std::vector<std::uint8_t> flags;
    if (!quoted.empty() && pipeline.normalized_tokens.has_special()) {
      flags = normalize_quoted_mask(pipeline, raw, quoted.subspan(raw.data() - text.data()), normalized.size());
    }
    const TextSpan segment{normalized, raw.data() == text.data()};
    pipeline.normalized_tokens.split(normalized, flags, on_token,
                                     [&](std::string_view part) { on_span(segment.get_subspan(part)); });
  });
  return tokens;
}

std::vector<Token> encode_with_limit(const TextPipeline& pipeline, std::string_view text, QuotedMask quoted,
                                     const SpecialTokenFrame& frame, Index max_token_count) {
  const TokenLimitError limit_error(max_token_count);
  const Index text_limit = max_token_count - std::ssize(frame.before) - std::ssize(frame.after);
  if (text_limit < 0) throw TokenLimitError(limit_error);

  // Normalizers process their entire input, so an oversized text is rejected from a prefix. Truncation changes only the
  // tokens next to the cut, which the margin covers, and trailing whitespace, which an added token may consume.
  constexpr std::size_t kTokenMargin = 1024;
  constexpr std::size_t kPrefixGrowth = 8;
  const std::size_t prefix_limit = std::min<std::size_t>(text_limit, text.size()) + kTokenMargin;
  for (std::size_t size = kPrefixGrowth * prefix_limit; 2 * size < text.size(); size *= kPrefixGrowth) {
    const std::string_view prefix = trim_right(text.substr(0, get_valid_utf8_length(text.substr(0, size))));
    run_pipeline(pipeline, prefix, quoted, prefix_limit, limit_error);
  }

  if (const std::size_t valid_length = get_valid_utf8_length(text); valid_length < text.size()) {
    fail("the text is not UTF-8: byte {} is 0x{:02X}; convert it, for example with iconv", valid_length,
         static_cast<unsigned char>(text[valid_length]));
  }
  std::vector<Token> tokens = run_pipeline(pipeline, text, quoted, text_limit, limit_error);
  tokens.insert_range(tokens.begin(), frame.before);
  tokens.append_range(frame.after);
  return tokens;
}

/// Returns a token's text before decoding, which is empty for a special token or an unused id.
std::string_view get_raw_text(const TextPipeline& pipeline, Token token) {
  const auto added = pipeline.added_token_texts.find(token);
  return added != pipeline.added_token_texts.end() ? added->second
                                                   : pipeline.model.get_vocabulary().get_token_text(token);
}

}  // namespace

Tokenizer::Tokenizer(const std::filesystem::path& model_directory)
    : pipeline_(std::make_unique<TextPipeline>(read_pipeline(find_tokenizer_file(model_directory)))) {}
Tokenizer::Tokenizer(Tokenizer&&) noexcept = default;
Tokenizer& Tokenizer::operator=(Tokenizer&&) noexcept = default;
Tokenizer::~Tokenizer() = default;

std::vector<Token> Tokenizer::encode(std::string_view text, bool add_special_tokens, Index max_token_count) const {
  return encode_with_limit(*pipeline_, text, {}, add_special_tokens ? pipeline_->frame : SpecialTokenFrame{},
                           max_token_count);
}

std::vector<Token> Tokenizer::encode(const QuotingText& text, Index max_token_count) const {
  require(text.quoted.size() == text.text.size(), "QuotingText::quoted must have one flag per byte");
  return encode_with_limit(*pipeline_, text.text, text.quoted, {}, max_token_count);
}

std::optional<Token> Tokenizer::get_eos_token() const { return pipeline_->eos_token; }

std::string Tokenizer::decode(std::span<const Token> tokens) const {
  TextStream stream(*this, {});
  std::string text;
  for (const Token token : tokens) text += stream.push(token);
  return text + stream.finish();
}

TextStream::TextStream(const Tokenizer* tokenizer, std::span<const Token> prompt)
    : pipeline_(tokenizer != nullptr ? tokenizer->pipeline_.get() : nullptr) {
  if (pipeline_ == nullptr) return;
  // The state depends only on the prompt's last character, and a token with text has at least one byte of it.
  constexpr int kMaxCharacterBytes = 4;
  std::size_t start = prompt.size();
  for (int token_count = 0; start > 0 && token_count < kMaxCharacterBytes;) {
    if (!get_raw_text(*pipeline_, prompt[--start]).empty()) ++token_count;
  }
  for (const Token token : prompt.subspan(start)) decode_token(token);
}

DecodedToken TextStream::decode_token(Token token) {
  if (pipeline_ == nullptr) return {};
  const auto& special_texts = pipeline_->special_token_texts;
  if (const auto special = special_texts.find(token); special != special_texts.end()) return {special->second, true};
  DecodedToken decoded{std::string(get_raw_text(*pipeline_, token))};
  if (decoded.bytes.empty()) return {};
  for (const Decoder& decoder : pipeline_->decoders) decoder(decoded.bytes, starts_output_);
  starts_output_ = false;
  incomplete_character_ += decoded.bytes;
  decoded.text = take_complete_characters(incomplete_character_);
  return decoded;
}

std::string TextStream::finish() {
  return std::string(std::exchange(incomplete_character_, {}).empty() ? "" : kReplacementCharacter);
}

}  // namespace rankwise
