#include "text/regex.hpp"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <limits>

#include "core/error.hpp"

namespace rankwise {
namespace {

PCRE2_SPTR to_code_units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

std::string get_pcre2_message(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

/// Returns a context without a backtracking limit. The default limit would reject a run of ten million spaces.
pcre2_match_context* get_match_context() {
  static const auto context = [] {
    std::shared_ptr<pcre2_match_context> created(pcre2_match_context_create(nullptr), &pcre2_match_context_free);
    pcre2_set_match_limit(created.get(), std::numeric_limits<std::uint32_t>::max());
    return created;
  }();
  return context.get();
}

}  // namespace

Regex::Regex(std::string_view pattern, std::uint32_t options) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code =
      pcre2_compile(to_code_units(pattern), pattern.size(), options | PCRE2_UTF, &error, &offset, nullptr);
  if (code == nullptr) fail("the pattern {:?} is not supported: {}", pattern, get_pcre2_message(error));
  code_ = std::shared_ptr<pcre2_code>(code, &pcre2_code_free);
  std::uint32_t matches_empty = 0;
  pcre2_pattern_info(code, PCRE2_INFO_MATCHEMPTY, &matches_empty);
  require(matches_empty == 0, "the pattern {:?} is not supported: it can match an empty string", pattern);
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
}

Regex::Regex(std::string_view pattern) : Regex(translate(pattern), PCRE2_UCP | PCRE2_MULTILINE) {}

Regex Regex::make_literal(std::string_view text) { return {text, PCRE2_LITERAL}; }

std::string Regex::translate(std::string_view pattern) {
  // Oniguruma interprets these differently: word and hex classes, scripts, `{m,n}+`, `{,n}`, `(?m)` and `&&`.
  static const Regex incompatible_syntax(R"(^(\\[wWbBhHvVKQ]|\\[pP]\{\w{3,}\}|\{[\d,]+\}\+|\{,\d+\}|\(\?\w*m|&&))", 0);
  static const Regex lexeme(R"(\\[pPx]\{\w+\}|\\.|\{[\d,]+\}\+?|\(\?\w*|&&|.)", 0);
  // PCRE2's own \s also matches U+180E, which Unicode no longer counts as a space.
  const std::string spaces = R"(\t-\r\x{85}\p{Z})";
  std::string translated;
  bool in_class = false;
  lexeme.for_each_part(pattern, [&](std::string_view part, bool /*is_match*/) {
    if (part == R"(\p{Han})") {
      translated += R"(\p{sc:Han})";  // Without the prefix, PCRE2 includes the punctuation that Han text uses.
      return;
    }
    const bool is_unsupported = incompatible_syntax.find(part, 0) || (in_class && (part == "[" || part == R"(\S)"));
    require(!is_unsupported, "the pattern {:?} is not supported, because of its {}", pattern, part);
    if (part == "[" || part == "]") in_class = part == "[";
    if (part == R"(\s)") {
      translated += in_class ? spaces : "[" + spaces + "]";
    } else if (part == R"(\S)") {
      translated += "[^" + spaces + "]";
    } else {
      translated += part;
    }
  });
  return translated;
}

std::optional<Regex::Match> Regex::find(std::string_view text, std::size_t start) const {
  if (start == text.size()) return std::nullopt;
  thread_local const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), &pcre2_match_data_free);
  const int result = pcre2_match(static_cast<pcre2_code*>(code_.get()), to_code_units(text), text.size(), start,
                                 PCRE2_NO_UTF_CHECK, match.get(), get_match_context());
  if (result == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (result < 0) {
    fail("the tokenizer's pattern failed at byte {}: {}; split the text", start, get_pcre2_message(result));
  }
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match.get());
  return Match{bounds[0], bounds[1]};
}

std::string Regex::replace(std::string_view text, std::string_view replacement) const {
  std::string result;
  for_each_part(text, [&](std::string_view part, bool is_match) { result += is_match ? replacement : part; });
  return result;
}

}  // namespace rankwise
