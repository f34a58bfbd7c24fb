#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "chat/jinja/value.hpp"

namespace rankwise::jinja {

struct Lexeme {
  enum class Kind : std::uint8_t {
    text,     ///< Outside tags.
    symbol,   ///< An operator, a bracket, or one of `{{ }} {% %}`.
    word,     ///< A name or a keyword.
    literal,  ///< A string or a number.
    end,
  };

  Kind kind;
  int line;
  std::string source_text;  ///< For a symbol or a word.
  Value value;              ///< For text or a literal.
};

/// Omits comments, and the whitespace that `-`, `trim_blocks` and `lstrip_blocks` remove. The last lexeme is `end`.
std::vector<Lexeme> lex(std::string_view source);

}  // namespace rankwise::jinja
