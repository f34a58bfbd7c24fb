// Python's string and dict methods.

#include "chat/jinja/builtins.hpp"
#include "chat/jinja/operators.hpp"
#include "chat/jinja/printing.hpp"
#include "text/unicode.hpp"

namespace rankwise::jinja {
namespace {

template <Side kEnds>
Value strip_method(const Value& object, const Call& call) {
  const auto [characters] = call.bind_parameters("chars");
  return strip(object.get_text(), kEnds, characters.is_given() ? &characters.get_text() : nullptr);
}

template <Side kEnd>
Value has_affix(const Value& object, const Call& call) {
  const auto [affixes] = call.bind_parameters("affix");
  return std::ranges::any_of(affixes.is(Shape::tuple) ? affixes.get_items() : Values{affixes}, [&](const Value& affix) {
    Budget::charge(affix.get_length());
    return kEnd == Side::left ? object.get_text().starts_with(affix.get_text())
                              : object.get_text().ends_with(affix.get_text());
  });
}

enum class Case : std::uint8_t { lower, upper, sentence, title };

template <Case kCase>
Value convert_case(const Value& object, const Call& call) {
  call.bind_parameters();
  Text text = object.get_text();
  bool upper = kCase != Case::lower;
  for (char32_t& character : text) {
    const char32_t code = get_code_point(character);
    character = (character & kQuotedBit) | (upper ? to_upper(code) : to_lower(code));
    upper = kCase == Case::upper || (kCase == Case::title && to_upper(code) == to_lower(code));
  }
  return text;
}

/// Returns a negative value for no limit.
Index get_limit(const Value& count) { return count.is_given() ? count.get_integer() : -1; }

Values split_words(TextView remaining, Index max_split_count) {
  Values words;
  while (!(remaining = strip(remaining, Side::left)).empty()) {
    const std::size_t length =
        max_split_count-- == 0 ? remaining.size() : std::ranges::find_if(remaining, is_blank) - remaining.begin();
    words.emplace_back(remaining.substr(0, length));
    remaining.remove_prefix(length);
  }
  return words;
}

Values split_at(TextView remaining, TextView separator, Index max_split_count) {
  require(!separator.empty(), "an empty separator is not supported");
  Values parts;
  for (std::size_t end = 0; std::ssize(parts) != max_split_count && (end = find(remaining, separator)) != kNotFound;) {
    parts.emplace_back(remaining.substr(0, end));
    remaining.remove_prefix(end + separator.size());
  }
  parts.emplace_back(remaining);
  return parts;
}

Value split(const Value& object, const Call& call) {
  const auto [separator, max_split_count] = call.bind_parameters("sep", "maxsplit");
  const Index limit = std::max<Index>(get_limit(max_split_count), -1);
  return separator.is_given() ? split_at(object.get_text(), separator.get_text(), limit)
                              : split_words(object.get_text(), limit);
}

Value reverse_value(const Value& value) {
  return value.is_given() ? get_slice(value, None{}, None{}, Index{-1}) : value;
}

Value split_from_right(const Value& object, const Call& call) {
  const auto [separator, max_split_count] = call.bind_parameters("sep", "maxsplit");
  Values parts = split(reverse_value(object), {call.name, {reverse_value(separator), max_split_count}}).get_items();
  for (Value& part : parts) part = reverse_value(part);
  return reverse_value(parts);
}

Value join_with(const Value& separator, const Values& parts) {
  Text text;
  for (const Value& part : parts) {
    if (&part != parts.data()) append(text, separator.get_text());
    append(text, part.get_text());
  }
  return text;
}

Value join_method(const Value& object, const Call& call) {
  return join_with(object, call.bind_parameters("iterable")[0].get_items());
}

Value replace(const Value& object, const Call& call) {
  const auto [old, replacement, count] = call.bind_parameters("old", "new", "count");
  return join_with(replacement.get_text(), split_at(object.get_text(), old.get_text(), get_limit(count)));
}

Value find_method(const Value& object, const Call& call) {
  return static_cast<Index>(find(object.get_text(), call.bind_parameters("sub")[0].get_text()));
}

Value count_method(const Value& object, const Call& call) {
  return Index{std::ssize(split_at(object.get_text(), call.bind_parameters("sub")[0].get_text(), -1)) - 1};
}

Value format_method(const Value& object, const Call& call) {
  const Values between = split_at(object.get_text(), U"{}", -1);
  Text text;
  for (std::size_t i = 0; i < between.size(); ++i) {
    require(between[i].get_text().find_first_of(U"{}") == kNotFound,
            "`format` is supported only with plain {{}} fields");
    require(i <= call.positional.size(), "`format` has too few arguments");
    if (i > 0) append(text, print(call.positional[i - 1]));
    append(text, between[i].get_text());
  }
  return text;
}

Value get_method(const Value& object, const Call& call) {
  const auto [key, fallback] = call.bind_parameters("key", "default");
  const Value* entry = find_entry(object.get_dict(), key);
  return entry != nullptr ? *entry : call.positional.size() == 2 ? fallback : None{};
}

/// Implements `keys`, `values` and `items`.
Value make_dict_view(const Value& object, const Call& call) {
  call.bind_parameters();
  const Collection& dict = object.get_dict();
  Values items = call.name == "values" ? dict.values : dict.items;
  for (std::size_t i = 0; call.name == "items" && i < items.size(); ++i) {
    items[i] = Value({dict.items[i], dict.values[i]}, Shape::tuple);
  }
  return {std::move(items), Shape::view};
}

const auto& get_string_methods() {
  static const std::map<std::string_view, Builtin> kStringMethods{
      {"capitalize", convert_case<Case::sentence>},
      {"count", count_method},
      {"endswith", has_affix<Side::right>},
      {"find", find_method},
      {"format", format_method},
      {"join", join_method},
      {"lower", convert_case<Case::lower>},
      {"lstrip", strip_method<Side::left>},
      {"replace", replace},
      {"rsplit", split_from_right},
      {"rstrip", strip_method<Side::right>},
      {"split", split},
      {"startswith", has_affix<Side::left>},
      {"strip", strip_method<Side::both>},
      {"title", convert_case<Case::title>},
      {"upper", convert_case<Case::upper>},
  };
  return kStringMethods;
}

const auto& get_dict_methods() {
  static const std::map<std::string_view, Builtin> kDictMethods{
      {"get", get_method}, {"items", make_dict_view}, {"keys", make_dict_view}, {"values", make_dict_view}};
  return kDictMethods;
}

}  // namespace

Value apply_method(const Value& object, const Call& call) {
  const auto& methods = object.is<Text>() ? get_string_methods() : get_dict_methods();
  if (!methods.contains(call.name) || !(object.is<Text>() || object.is(Shape::dict))) {
    fail("the method `{}` of {} is not supported", call.name, object.describe());
  }
  return methods.at(call.name)(object, call);
}

}  // namespace rankwise::jinja
