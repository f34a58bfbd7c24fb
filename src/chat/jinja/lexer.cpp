#include "chat/jinja/lexer.hpp"

#include "core/files.hpp"
#include "core/parsing.hpp"

namespace rankwise::jinja {
namespace {

bool is_digit(char32_t character) { return character >= '0' && character <= '9'; }

bool is_name_character(char32_t character) {
  return character < 0x80 && (std::isalnum(static_cast<int>(character)) != 0 || character == '_');
}

template <class T>
T to_number(TextView digits, auto... base) {
  const std::string ascii = to_string(digits);
  const std::optional<T> number = parse_number<T>(ascii, base...);
  require(number.has_value(), "the number {:.40?} is not supported", ascii);
  return *number;
}

/// Converts line endings to LF, and removes a trailing one.
Text normalize_lines(std::string_view source) {
  std::string result = normalize_line_endings(source);
  if (result.ends_with('\n')) result.pop_back();
  return to_text(result);
}

class Lexer {
 public:
  explicit Lexer(TextView source) : remaining_(source) {}

  std::vector<Lexeme> run() try {
    while (!remaining_.empty()) {
      read_text();
      if (!remaining_.empty()) read_tag();
    }
    emit(end);
    return std::move(lexemes_);
  } catch (const Error& error) {
    fail_at_line(line_, error);
  }

 private:
  using enum Lexeme::Kind;

  char32_t peek(std::size_t offset) const { return offset < remaining_.size() ? remaining_[offset] : 0; }

  TextView take(std::size_t count) {
    const TextView taken = remaining_.substr(0, count);
    remaining_.remove_prefix(taken.size());
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    if (!taken.empty()) starts_line_ = taken.back() == '\n';
    return taken;
  }

  bool accept(TextView start) { return remaining_.starts_with(start) && !take(start.size()).empty(); }

  /// Returns the offset of the first character at or after `offset` that does not satisfy `predicate`.
  std::size_t skip_while(std::size_t offset, bool (*predicate)(char32_t)) const {
    while (predicate(peek(offset))) ++offset;
    return offset;
  }

  void emit(Lexeme::Kind kind, TextView source_text = {}, Value value = {}) {
    lexemes_.push_back({kind, line_, to_string(source_text), std::move(value)});
  }

  void read_text() {
    const bool started_line = starts_line_;
    std::size_t length = remaining_.find('{');
    while (length != kNotFound && TextView(U"{%#").find(peek(length + 1)) == kNotFound) {
      length = remaining_.find('{', length + 1);
    }
    TextView content = take(length);
    if (peek(2) == '-') {
      content = strip(content, Side::right);
    } else if (!remaining_.empty() && peek(1) != '{' && peek(2) != '+') {
      const std::size_t last_line = content.rfind('\n') + 1;
      const bool is_indentation =
          (last_line > 0 || started_line) && strip(content.substr(last_line), Side::left).empty();
      if (is_indentation) content = content.substr(0, last_line);
    }
    if (!content.empty()) emit(text, {}, content);
  }

  void read_tag() {
    const TextView opening = take(2);
    if (!accept(U"-")) accept(U"+");
    if (opening == U"{#") {
      while (!accept_closing(U"#}")) require(!take(1).empty(), "a comment is not closed");
      return;
    }
    const TextView closing = opening == U"{{" ? U"}}" : U"%}";
    emit(symbol, opening);
    for (open_brace_count_ = 0; take(skip_while(0, is_blank)), open_brace_count_ > 0 || !accept_closing(closing);) {
      read_lexeme();
    }
    emit(symbol, closing);
  }

  bool accept_closing(TextView closing) {
    const bool is_block = closing != U"}}";
    const bool has_modifier = peek(0) == '-' || (peek(0) == '+' && is_block);
    if (!remaining_.substr(has_modifier ? 1 : 0).starts_with(closing)) return false;
    const char32_t modifier = take(has_modifier ? 3 : 2).front();
    if (modifier == '-') take(skip_while(0, is_blank));
    if (is_block && !has_modifier) accept(U"\n");
    return true;
  }

  void read_lexeme() {
    require(!remaining_.empty(), "a tag is not closed");
    if (is_digit(peek(0))) return emit(literal, {}, read_number());
    if (is_name_character(peek(0))) return emit(word, take(skip_while(0, is_name_character)));
    if (peek(0) == '"' || peek(0) == '\'') return emit(literal, {}, read_string());
    for (const TextView pair : {U"==", U"!=", U"<=", U">=", U"//", U"**"}) {
      if (accept(pair)) return emit(symbol, pair);
    }
    open_brace_count_ += static_cast<int>(peek(0) == '{') - static_cast<int>(peek(0) == '}');
    emit(symbol, take(1));
  }

  Value read_number() {
    const std::size_t integer_length = skip_while(0, is_digit);
    std::size_t length = integer_length;
    if (lexemes_.back().source_text != ".") {  // In `a.0.1` each number is an index.
      if (peek(length) == '.' && is_digit(peek(length + 1))) length = skip_while(length + 1, is_digit);
      const std::size_t exponent = length + (peek(length + 1) == '-' || peek(length + 1) == '+' ? 2 : 1);
      if ((peek(length) == 'e' || peek(length) == 'E') && is_digit(peek(exponent))) {
        length = skip_while(exponent, is_digit);
      }
    }
    if (length == integer_length) return to_number<Index>(take(length));
    return to_number<double>(take(length));
  }

  Text read_string() {
    const TextView quote = take(1);
    Text string;
    while (!accept(quote)) {
      require(!remaining_.empty(), "a string is not closed");
      if (!accept(U"\\\n")) string += accept(U"\\") ? read_escape() : take(1).front();
    }
    return string;
  }

  /// Reads the escape sequence after a backslash. As in Python, an unrecognized one keeps its backslash.
  char32_t read_escape() {
    if (const std::size_t i = TextView(U"\\'\"abfnrtv").find(peek(0)); i != kNotFound) {
      take(1);
      return U"\\'\"\a\b\f\n\r\t\v"[i];
    }
    require(peek(0) != 'N', "the escape \\N is not supported");
    std::size_t octal = 0;
    while (octal < 3 && peek(octal) >= '0' && peek(octal) < '8') ++octal;
    if (octal > 0) return to_number<std::uint32_t>(take(octal), 8);
    const std::size_t width = TextView(U"xuU").find(peek(0));
    if (width == kNotFound) return '\\';
    take(1);
    const auto code = to_number<std::uint32_t>(take(2 << width), 16);
    require(code <= 0x10FFFF && !Range{0xD800, 0xE000}.contains(code), "U+{:X} is not a character", code);
    return code;
  }

  TextView remaining_;
  int line_ = 1;
  bool starts_line_ = true;
  int open_brace_count_ = 0;  ///< Inside a dict, `}}` does not close the tag.
  std::vector<Lexeme> lexemes_;
};

}  // namespace

std::vector<Lexeme> lex(std::string_view source) { return Lexer(normalize_lines(source)).run(); }

}  // namespace rankwise::jinja
