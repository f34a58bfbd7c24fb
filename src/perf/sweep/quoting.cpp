#include "perf/sweep/quoting.hpp"

#include <algorithm>
#include <cctype>

#include "text/unicode.hpp"

namespace rankwise::perf {
namespace {

struct Replacement {
  char character;
  std::string_view text;
};

std::string replace_characters(std::string_view text, std::initializer_list<Replacement> replacements) {
  std::string result;
  for (const char& character : text) {
    const auto* found = std::ranges::find(replacements, character, &Replacement::character);
    result += found == replacements.end() ? std::string_view(&character, 1) : found->text;
  }
  return result;
}

/// XML also forbids U+FFFE and U+FFFF.
bool is_control(char32_t code) {
  return code < 0x20 || (code >= 0x7F && code < 0xA0) || code == 0xFFFE || code == 0xFFFF;
}

bool is_shell_safe(unsigned char character) {
  return std::isalnum(character) != 0 || std::string_view("-_./:,=+@%").contains(character);
}

}  // namespace

std::string make_printable(std::string_view text) {
  std::string bytes = replace_characters(text, {{'\t', " "}, {'\n', " "}, {'\r', " "}});
  const std::string valid = take_complete_characters(bytes);
  std::string result;
  for (std::string_view rest = valid; !rest.empty();) {
    const std::string_view character = get_first_character(rest);
    result += is_control(decode_code_point(character)) ? kReplacementCharacter : character;
    rest.remove_prefix(character.size());
  }
  if (!bytes.empty()) result += kReplacementCharacter;
  return result;
}

std::string escape_markup(std::string_view text) {
  return replace_characters(make_printable(text), {{'&', "&amp;"}, {'<', "&lt;"}, {'>', "&gt;"}, {'"', "&quot;"}});
}

std::string quote_csv_cell(std::string_view text) {
  const std::string cell = replace_characters(make_printable(text), {{'"', "\"\""}});
  const bool is_formula = !cell.empty() && cell.find_first_of("=+-@") <= cell.find_first_not_of(' ');
  return (is_formula ? "\"'" : "\"") + cell + '"';
}

std::string quote_shell_command(const CommandLine& arguments) {
  std::string line;
  for (const std::string& argument : arguments) {
    if (!line.empty()) line += ' ';
    const bool is_safe = !argument.empty() && std::ranges::all_of(argument, is_shell_safe);
    line += is_safe ? argument : '\'' + replace_characters(argument, {{'\'', "'\\''"}}) + '\'';
  }
  return line;
}

}  // namespace rankwise::perf
