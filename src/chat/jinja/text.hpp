#pragma once

// Template strings, with taint tracking. Each character has a bit, ignored by comparisons, that is set if it is quoted
// from a message. The bit survives trimming, splitting and joining, and the tokenizer matches no special token there.

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>

#include "core/range.hpp"
#include "text/tokenizer.hpp"

namespace rankwise::jinja {

enum class Origin : std::uint8_t { trusted, quoted };

inline constexpr char32_t kQuotedBit = 1U << 31;

constexpr char32_t get_code_point(char32_t character) { return character & ~kQuotedBit; }
constexpr Origin get_origin(char32_t character) { return character >= kQuotedBit ? Origin::quoted : Origin::trusted; }

struct OriginInsensitiveTraits : std::char_traits<char32_t> {
  static constexpr bool eq(char32_t left, char32_t right) { return get_code_point(left) == get_code_point(right); }
  static constexpr bool lt(char32_t left, char32_t right) { return get_code_point(left) < get_code_point(right); }
  static constexpr int compare(const char32_t* left, const char32_t* right, std::size_t count) {
    const auto [first, second] = std::mismatch(left, left + count, right, eq);
    return first == left + count ? 0
                                 : static_cast<int>(get_code_point(*first)) - static_cast<int>(get_code_point(*second));
  }
  static constexpr const char32_t* find(const char32_t* text, std::size_t count, char32_t expected) {
    const char32_t* found = std::find_if(text, text + count, [&](char32_t other) { return eq(other, expected); });
    return found == text + count ? nullptr : found;
  }
};

using Text = std::basic_string<char32_t, OriginInsensitiveTraits>;
using TextView = std::basic_string_view<char32_t, OriginInsensitiveTraits>;

inline constexpr std::size_t kNotFound = TextView::npos;

Text to_text(std::string_view utf8, Origin origin = Origin::trusted);
std::string to_string(TextView text);
QuotingText to_quoting_text(TextView text);

// These functions charge their work to the `Budget`.

void append(Text& text, TextView suffix);
std::size_t find(TextView text, TextView part, std::size_t from = 0);

/// Python's `isspace`.
bool is_blank(char32_t character);

enum class Side : std::uint8_t { left, right, both };

/// Removes any of `characters` from the given side, or whitespace if `characters` is null.
TextView strip(TextView text, Side side, const Text* characters = nullptr);

}  // namespace rankwise::jinja
