#include "chat/jinja/text.hpp"

#include "chat/jinja/budget.hpp"
#include "text/unicode.hpp"

namespace rankwise::jinja {

Text to_text(std::string_view utf8, Origin origin) {
  Budget::charge(std::ssize(utf8));
  require(get_valid_utf8_length(utf8) == utf8.size(), "the text is not UTF-8; convert it, for example with iconv");
  Text text;
  text.reserve(utf8.size());
  while (!utf8.empty()) {
    const std::string_view character = get_first_character(utf8);
    text.push_back(decode_code_point(character) | (origin == Origin::quoted ? kQuotedBit : 0));
    utf8.remove_prefix(character.size());
  }
  return text;
}

std::string to_string(TextView text) {
  Budget::charge(std::ssize(text));
  return to_quoting_text(text).text;
}

QuotingText to_quoting_text(TextView text) {
  QuotingText result;
  for (const char32_t character : text) {
    result.text += to_utf8(get_code_point(character));
    result.quoted.resize(result.text.size(), get_origin(character) == Origin::quoted);
  }
  return result;
}

void append(Text& text, TextView suffix) {
  Budget::charge(std::ssize(suffix));
  text += suffix;
}

std::size_t find(TextView text, TextView part, std::size_t from) {
  const auto is_equal = [](char32_t left, char32_t right) {
    Budget::charge(1);
    return OriginInsensitiveTraits::eq(left, right);
  };
  if (from > text.size()) return kNotFound;
  const auto* found = std::search(text.begin() + from, text.end(), part.begin(), part.end(), is_equal);
  return found == text.end() && !part.empty() ? kNotFound : found - text.begin();
}

bool is_blank(char32_t character) {
  constexpr Range kSeparators{0x1C, 0x20};
  return kSeparators.contains(get_code_point(character)) || is_space(to_utf8(get_code_point(character)));
}

TextView strip(TextView text, Side side, const Text* characters) {
  const auto should_strip = [&](char32_t character) {
    Budget::charge(1);
    return characters != nullptr ? find(*characters, {&character, 1}) != kNotFound : is_blank(character);
  };
  while (side != Side::right && !text.empty() && should_strip(text.front())) text.remove_prefix(1);
  while (side != Side::left && !text.empty() && should_strip(text.back())) text.remove_suffix(1);
  return text;
}

}  // namespace rankwise::jinja
