#include "chat/jinja/printing.hpp"

#include <cmath>
#include <numeric>

#include "chat/jinja/operators.hpp"
#include "text/unicode.hpp"

namespace rankwise::jinja {
namespace {

/// Serializes values as Python's `repr` does or, given a `JsonStyle`, as JSON.
class Writer {
 public:
  explicit Writer(const JsonStyle* json) : json_(json != nullptr), style_(json_ ? *json : JsonStyle{}) {}

  Text operator()(const Value& value) && {
    write(value, 0);
    return std::move(text_);
  }

 private:
  void write_ascii(std::string_view ascii, Origin origin = Origin::trusted) { append(text_, to_text(ascii, origin)); }

  void write(const Value& value, int level) {
    Budget::charge(Budget::kStepCost);
    if (value.is<Text>()) return write_string(value.get_text());
    if (value.is(Shape::list) || value.is(Shape::tuple) || value.is(Shape::dict)) {
      return write_collection(*value.as<Collection>(), level);
    }
    write_ascii(format_scalar(value));
  }

  std::string format_scalar(const Value& value) const {
    if (value.is<None>()) return json_ ? "null" : "None";
    if (value.is<bool>() && json_) return value.is_true() ? "true" : "false";
    if (value.is<bool>()) return value.is_true() ? "True" : "False";
    if (value.is<Index>()) return std::to_string(value.get_integer());
    if (value.is<Undefined>() && !json_) return "Undefined";
    if (!value.is<double>()) fail("printing {} is not supported", value.describe());
    require(std::isfinite(value.get_number()), "printing {} is not supported", value.get_number());
    const std::string digits = fmt::format("{}", value.get_number());
    return digits.find_first_of(".e") == std::string::npos ? digits + ".0" : digits;
  }

  /// Returns the escape sequence for `code`, or an empty string if it needs none.
  std::string escape(std::uint32_t code, char32_t quote) const {
    if (code == quote || code == '\\') return {'\\', static_cast<char>(code)};
    const std::u32string_view named = json_ ? U"\n\r\t\b\f" : U"\n\r\t";
    if (const std::size_t i = named.find(code); i != kNotFound) return {'\\', "nrtbf"[i]};
    if (!json_) {
      if (is_printable(code)) return {};
      if (code <= 0xFF) return fmt::format("\\x{:02x}", code);
      return code <= 0xFFFF ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
    }
    if (code >= ' ' && (code <= '~' || !style_.ascii_only)) return {};
    if (code <= 0xFFFF) return fmt::format("\\u{:04x}", code);
    return fmt::format("\\u{:04x}\\u{:04x}", 0xD800 + ((code - 0x10000) >> 10), 0xDC00 + (code & 0x3FF));
  }

  void write_string(const Text& string) {
    Budget::charge(std::ssize(string));
    const char32_t quote = json_ || (string.find('\'') != kNotFound && string.find('"') == kNotFound) ? '"' : '\'';
    text_ += quote;
    for (const char32_t character : string) {
      const std::string escaped = escape(get_code_point(character), quote);
      if (escaped.empty()) {
        text_.push_back(character);
      } else {
        write_ascii(escaped, get_origin(character));
      }
    }
    text_ += quote;
  }

  void start_line(int level) {
    if (!style_.indent) return;
    write_ascii("\n");
    for (int i = 0; i < level; ++i) append(text_, *style_.indent);
  }

  void write_key(const Value& key, int level) {
    write(json_ && !key.is<Text>() ? Value(to_text(format_scalar(key))) : key, level);
    append(text_, style_.key_separator);
  }

  void write_collection(const Collection& collection, int level) {
    const bool is_dict = collection.shape == Shape::dict;
    const bool is_tuple = collection.shape == Shape::tuple && !json_;
    const Values& items = collection.items;
    std::vector<std::size_t> indices(items.size());
    std::ranges::iota(indices, 0);
    if (is_dict && style_.sort_keys) {
      std::ranges::stable_sort(indices, [&](auto left, auto right) { return compare("<", items[left], items[right]); });
    }
    const std::string_view brackets = is_dict ? "{}" : is_tuple ? "()" : "[]";
    write_ascii(brackets.substr(0, 1));
    for (const std::size_t index : indices) {
      if (index != indices.front()) append(text_, style_.item_separator);
      start_line(level + 1);
      if (is_dict) write_key(items[index], level + 1);
      write(is_dict ? collection.values[index] : items[index], level + 1);
    }
    if (is_tuple && items.size() == 1) write_ascii(",");
    if (!items.empty()) start_line(level);
    write_ascii(brackets.substr(1));
  }

  bool json_;
  JsonStyle style_;
  Text text_;
};

}  // namespace

Text print(const Value& value) {
  if (value.is<Undefined>()) return {};
  if (!value.is<Text>()) return Writer(nullptr)(value);
  Budget::charge(value.get_length());
  return value.get_text();
}

Text print_json(const Value& value, const JsonStyle& style) { return Writer(&style)(value); }

}  // namespace rankwise::jinja
