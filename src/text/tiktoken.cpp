#include "text/tiktoken.hpp"

#include <cstdint>
#include <ranges>
#include <string>
#include <utility>
#include <vector>

#include "core/error.hpp"
#include "core/parsing.hpp"
#include "text/added_tokens.hpp"
#include "text/byte_alphabet.hpp"
#include "text/unicode.hpp"

namespace rankwise {
namespace {

constexpr Token kReservedTokenCount = 256;
constexpr std::size_t kMaxTiktokenLineLength = 4096;

/// Returns Kimi's split pattern. Its letter classes exclude Han, and are written as complements, because PCRE2 has no
/// class intersection.
std::string make_kimi_split_pattern() {
  return fmt::format(R"(\p{{Han}}+|{prefix}{upper}*{lower}+{suffix}|{prefix}{upper}+{lower}*{suffix}|{others})",
                     fmt::arg("prefix", R"([^\r\n\p{L}\p{N}]?)"),
                     fmt::arg("upper", R"([^\p{Ll}\p{N}\p{P}\p{S}\p{Z}\p{C}\p{Han}])"),
                     fmt::arg("lower", R"([^\p{Lu}\p{Lt}\p{N}\p{P}\p{S}\p{Z}\p{C}\p{Han}])"),
                     fmt::arg("suffix", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"),
                     fmt::arg("others", R"(\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)"));
}

/// Returns an empty string for invalid input.
std::string decode_base64(std::string_view text) {
  constexpr std::string_view kDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string bytes;
  std::uint32_t bits = 0;
  int bit_count = 0;
  for (const char character : text.substr(0, text.find_last_not_of('=') + 1)) {
    const std::size_t digit = kDigits.find(character);
    if (digit == std::string_view::npos) return {};
    bits = bits << 6 | static_cast<std::uint32_t>(digit);
    bit_count += 6;
    if (bit_count < 8) continue;
    bit_count -= 8;
    bytes += static_cast<char>(bits >> bit_count);
  }
  return bytes;
}

std::vector<std::string> parse_tiktoken_lines(std::string_view text) {
  require(get_valid_utf8_length(text) == text.size(), "it is not a text file; copy or download it again");
  const ByteAlphabet alphabet;
  std::vector<std::string> token_texts;
  for (const auto characters : text | std::views::split('\n')) {
    const std::string_view line = trim_right(std::string_view(characters));
    if (line.empty()) continue;
    const std::size_t space = line.find(' ');
    const std::string bytes = decode_base64(line.substr(0, space));
    require(line.size() <= kMaxTiktokenLineLength && !bytes.empty() &&
                parse_number<std::size_t>(line.substr(space + 1)) == token_texts.size(),
            "expected a token in base64 and the id {}, got {:.40?}; copy or download it again", token_texts.size(),
            line);
    token_texts.push_back(alphabet.encode(bytes));
  }
  require(!token_texts.empty(), "the vocabulary is empty");
  return token_texts;
}

/// Any two tokens merge if their concatenation is a token.
std::vector<std::string> list_token_splits(const Vocabulary& vocabulary, Token token_count) {
  std::vector<std::string> merges;
  for (Token token = 0; token < token_count; ++token) {
    const std::string_view text = vocabulary.get_token_text(token);
    for (std::size_t size = 1; size < text.size(); ++size) {
      if (vocabulary.find(text.substr(0, size)) == kNoToken || vocabulary.find(text.substr(size)) == kNoToken) continue;
      merges.emplace_back(text.substr(0, size));
      merges.emplace_back(text.substr(size));
    }
  }
  return merges;
}

/// The ids after the vocabulary are reserved, and tokenizer_config.json names some of them and sets their flags.
Json list_reserved_tokens(const TokenizerConfig& config, Token first_token) {
  const Json named_tokens = config.get_json().value("added_tokens_decoder", Json::object());
  Json tokens;
  for (Token token = first_token; token < first_token + kReservedTokenCount; ++token) {
    const auto named = named_tokens.find(std::to_string(token));
    const bool is_named = named != named_tokens.end();
    tokens.push_back({{"content", is_named ? named->at("content") : Json(fmt::format("<|reserved_token_{}|>", token))},
                      {"special", !is_named},
                      {"normalized", false},
                      {"single_word", false},
                      {"lstrip", false},
                      {"rstrip", false}});
  }
  return tokens;
}

}  // namespace

TiktokenModel parse_tiktoken_model(std::string_view text, const TokenizerConfig& config) {
  require(config.get_json().value("tokenizer_class", Json()) == "TikTokenTokenizer",
          R"(it is supported only with Kimi's "tokenizer_class", TikTokenTokenizer; convert it to a tokenizer.json)");
  std::vector<std::string> token_texts = parse_tiktoken_lines(text);
  const auto token_count = static_cast<Token>(token_texts.size());
  Vocabulary vocabulary(std::move(token_texts));
  const std::vector<std::string> merges = list_token_splits(vocabulary, token_count);
  const Json split{{"type", "Split"}, {"pattern", {{"Regex", make_kimi_split_pattern()}}}, {"behavior", "Isolated"}};
  const Json byte_level{{"type", "ByteLevel"}, {"add_prefix_space", false}, {"use_regex", false}};
  return {{std::move(vocabulary), merges, {.ignore_merges = true, .ranks_by_result = true}},
          token_count,
          {{"added_tokens", list_reserved_tokens(config, token_count)},
           {"pre_tokenizer", {{"type", "Sequence"}, {"pretokenizers", Json::array({split, byte_level})}}},
           {"decoder", byte_level}}};
}

}  // namespace rankwise
