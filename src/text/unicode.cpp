#include "text/unicode.hpp"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <bit>
#include <utility>
#include <vector>

#include "core/range.hpp"

namespace rankwise {
namespace {

using CodePoints = std::vector<utf8proc_int32_t>;

bool is_ascii(char byte) { return static_cast<unsigned char>(byte) < 0x80; }

/// One character, or its longest well-formed prefix (at least one byte).
struct Utf8Sequence {
  enum class State : std::uint8_t { complete, incomplete, ill_formed };
  State state;
  std::size_t length;
};

Utf8Sequence scan_first_sequence(std::string_view bytes) {
  using enum Utf8Sequence::State;
  const auto lead = static_cast<unsigned char>(bytes.front());
  if (lead < 0x80) return {complete, 1};
  if (lead < 0xC2 || lead > 0xF4) return {ill_formed, 1};
  // The second byte's range excludes overlong forms, surrogates, and code points above U+10FFFF.
  Range allowed{0x80, 0xC0};
  if (lead == 0xE0) allowed.begin = 0xA0;
  if (lead == 0xED) allowed.end = 0xA0;
  if (lead == 0xF0) allowed.begin = 0x90;
  if (lead == 0xF4) allowed.end = 0x90;
  const std::size_t length = std::countl_one(lead);
  for (std::size_t i = 1; i < length; ++i) {
    if (i == bytes.size()) return {incomplete, i};
    if (!allowed.contains(static_cast<unsigned char>(bytes[i]))) return {ill_formed, i};
    allowed = {0x80, 0xC0};
  }
  return {complete, length};
}

utf8proc_category_t get_category(char32_t code) { return utf8proc_category(static_cast<utf8proc_int32_t>(code)); }

/// Equivalent to utf8proc_decompose, which takes quadratic time to order a run of combining marks.
CodePoints decompose(std::string_view text, bool compatibility) {
  const auto options = static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | (compatibility ? UTF8PROC_COMPAT : 0));
  CodePoints codes;
  codes.reserve(text.size());
  std::array<utf8proc_int32_t, 18> parts{};  // U+FDFA has the longest decomposition.
  while (!text.empty()) {
    const std::string_view character = get_first_character(text);
    const auto code = static_cast<utf8proc_int32_t>(decode_code_point(character));
    const auto count = utf8proc_decompose_char(code, parts.data(), std::ssize(parts), options, nullptr);
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
    text.remove_prefix(character.size());
  }
  const auto combining_class = [](utf8proc_int32_t code) { return utf8proc_get_property(code)->combining_class; };
  for (auto marks = codes.begin(); marks != codes.end();) {
    marks = std::find_if(marks, codes.end(), combining_class);
    const auto end = std::find_if_not(marks, codes.end(), combining_class);
    std::ranges::stable_sort(marks, end, {}, combining_class);
    marks = end;
  }
  return codes;
}

std::string encode_code_points(CodePoints codes, bool compose) {
  const auto options = static_cast<utf8proc_option_t>(compose ? UTF8PROC_COMPOSE | UTF8PROC_STABLE : 0);
  codes.push_back(0);  // utf8proc_reencode works in place, and needs space for a terminating null.
  const auto length = utf8proc_reencode(codes.data(), std::ssize(codes) - 1, options);
  return {reinterpret_cast<const char*>(codes.data()), static_cast<std::size_t>(length)};
}

}  // namespace

std::size_t get_valid_utf8_length(std::string_view bytes) {
  std::size_t length = 0;
  while (length < bytes.size()) {
    const Utf8Sequence next = scan_first_sequence(bytes.substr(length));
    if (next.state != Utf8Sequence::State::complete) break;
    length += next.length;
  }
  return length;
}

std::string take_complete_characters(std::string& bytes) {
  std::string text;
  std::string_view remaining = bytes;
  while (!remaining.empty()) {
    const Utf8Sequence next = scan_first_sequence(remaining);
    if (next.state == Utf8Sequence::State::incomplete) break;
    text += next.state == Utf8Sequence::State::complete ? remaining.substr(0, next.length) : kReplacementCharacter;
    remaining.remove_prefix(next.length);
  }
  bytes.erase(0, bytes.size() - remaining.size());
  return text;
}

std::string_view get_first_character(std::string_view text) {
  return text.substr(0, std::max(1, std::countl_one(static_cast<unsigned char>(text.front()))));
}

std::string_view get_last_character(std::string_view text) {
  std::size_t start = text.size() - 1;
  while (std::countl_one(static_cast<unsigned char>(text[start])) == 1) --start;
  return text.substr(start);
}

Index count_characters(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
}

char32_t decode_code_point(std::string_view character) {
  utf8proc_int32_t code = 0;
  utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(character.data()), std::ssize(character), &code);
  return code;
}

std::string to_utf8(char32_t code) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  return {bytes.begin(), bytes.begin() + utf8proc_encode_char(static_cast<utf8proc_int32_t>(code), bytes.data())};
}

bool is_space(std::string_view character) {
  const char32_t code = decode_code_point(character);
  const utf8proc_category_t category = get_category(code);
  return (code >= '\t' && code <= '\r') || code == 0x85 ||
         (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

bool is_word_character(std::string_view character) {
  constexpr std::array<Range, 5> kJoinersAndEnclosedLetters{
      {{0x200C, 0x200E}, {0x24B6, 0x24EA}, {0x1F130, 0x1F14A}, {0x1F150, 0x1F16A}, {0x1F170, 0x1F18A}}};
  const char32_t code = decode_code_point(character);
  const utf8proc_category_t category = get_category(code);
  // Letters, marks, digits and letter-like numbers are consecutive categories.
  return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) || category == UTF8PROC_CATEGORY_PC ||
         std::ranges::any_of(kJoinersAndEnclosedLetters, [&](Range range) { return range.contains(code); });
}

bool is_printable(char32_t code) {
  return code == ' ' || (get_category(code) != UTF8PROC_CATEGORY_CN && get_category(code) < UTF8PROC_CATEGORY_ZS);
}

char32_t to_lower(char32_t code) { return utf8proc_tolower(static_cast<utf8proc_int32_t>(code)); }

char32_t to_upper(char32_t code) { return utf8proc_toupper(static_cast<utf8proc_int32_t>(code)); }

void normalize(std::string& text, NormalForm form) {
  if (std::ranges::all_of(text, is_ascii)) return;
  // utf8proc 2.8 drops U+11A7 after a Hangul syllable. Nothing composes with it, so the text is split there.
  std::string result;
  for (std::string_view remaining = text; !remaining.empty();) {
    const std::string_view segment = remaining.substr(0, remaining.find("\u11A7", 1));
    result += encode_code_points(decompose(segment, form == NormalForm::nfkc || form == NormalForm::nfkd),
                                 form == NormalForm::nfc || form == NormalForm::nfkc);
    remaining.remove_prefix(segment.size());
  }
  text = std::move(result);
}

}  // namespace rankwise
