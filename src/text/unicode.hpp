#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "core/range.hpp"

namespace rankwise {

inline constexpr std::string_view kReplacementCharacter = "\uFFFD";

/// Returns the length of the longest prefix of `bytes` that is valid UTF-8.
std::size_t get_valid_utf8_length(std::string_view bytes);

/// Removes and returns all of `bytes` but an incomplete last character. Each ill-formed sequence becomes U+FFFD.
std::string take_complete_characters(std::string& bytes);

// The functions below take valid UTF-8.

/// `text` must not be empty.
std::string_view get_first_character(std::string_view text);
std::string_view get_last_character(std::string_view text);

Index count_characters(std::string_view text);
char32_t decode_code_point(std::string_view character);
std::string to_utf8(char32_t code);

/// `\s` and `\w`, as Unicode defines them for regular expressions.
bool is_space(std::string_view character);
bool is_word_character(std::string_view character);

/// Python's `isprintable`: false for control and unassigned characters, and for separators other than the space.
bool is_printable(char32_t code);

/// Simple case mapping: one code point to one, independent of context.
char32_t to_lower(char32_t code);
char32_t to_upper(char32_t code);

enum class NormalForm : std::uint8_t { nfc, nfd, nfkc, nfkd };

void normalize(std::string& text, NormalForm form);

}  // namespace rankwise
