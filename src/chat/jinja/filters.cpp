// Jinja's built-in filters.

#include <charconv>
#include <cmath>

#include "chat/jinja/builtins.hpp"
#include "chat/jinja/operators.hpp"
#include "chat/jinja/printing.hpp"

namespace rankwise::jinja {
namespace {

/// Adapts `kFunction` to a filter that takes no arguments.
template <auto kFunction>
Value apply_without_arguments(const Value& object, const Call& call) {
  call.bind_parameters();
  return kFunction(object);
}

/// Converts the operand to a string, and calls the string method that has the filter's name.
Value apply_as_method(const Value& object, const Call& call) { return apply_method(print(object), call); }

Value trim_filter(const Value& object, const Call& call) {
  return apply_as_method(object, {"strip", call.positional, call.named});
}

Value replace_filter(const Value& object, const Call& call) {
  const auto [old, replacement, count] = call.bind_parameters("old", "new", "count");
  return apply_as_method(object, {"replace", {print(old), print(replacement), count}});
}

/// Unlike Python's method, this filter starts words only after whitespace, hyphens and opening brackets.
Value to_title_case(const Value& object) {
  Text text = apply_as_method(object, {"lower"}).get_text();
  const Text upper = apply_as_method(object, {"upper"}).get_text();
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (i == 0 || is_blank(text[i - 1]) || TextView(U"-({[<").find(text[i - 1]) != kNotFound) text[i] = upper[i];
  }
  return text;
}

Value default_filter(const Value& object, const Call& call) {
  const auto [fallback, when_false] = call.bind_parameters("default_value", "boolean");
  if (!object.is<Undefined>() && (object.is_true() || !when_false.is_true())) return object;
  return call.positional.empty() ? fallback.or_else(Text()) : fallback;
}

/// `width` is a number of spaces, or the indentation string itself.
Text make_indentation(const Value& width) {
  return (width.is<Text>() ? width : calculate("*", Text(U" "), width)).get_text();
}

Value indent_filter(const Value& object, const Call& call) {
  const auto [width, first, blank] = call.bind_parameters("width", "first", "blank");
  const Text margin = make_indentation(width.or_else(Index{4}));
  Value unified = object.get_text() + U'\n';
  for (const TextView line_break :
       {U"\r\n", U"\r", U"\v", U"\f", U"\x1C", U"\x1D", U"\x1E", U"\x85", U"\u2028", U"\u2029"}) {
    unified = apply_method(unified, {"replace", {line_break, Text(U"\n")}});
  }
  Values lines = apply_method(unified, {"split", {Text(U"\n")}}).get_items();
  lines.pop_back();
  Text text;
  bool is_first = true;
  for (const Value& line : lines) {
    if (!is_first) text += '\n';
    if (is_first ? first.is_true() : line.is_true() || blank.is_true()) append(text, margin);
    append(text, line.get_text());
    is_first = false;
  }
  return text;
}

Value to_json(const Value& object, const Call& call) {
  const auto [ascii, width, separators, sorted] =
      call.bind_parameters("ensure_ascii", "indent", "separators", "sort_keys");
  JsonStyle style{.ascii_only = ascii.is_true(), .sort_keys = sorted.is_true()};
  if (width.is_given()) {
    style.indent = make_indentation(width);
    style.item_separator = U",";
  }
  if (separators.is_given()) {
    style.item_separator = print(get_subscript(separators, Index{0}).get_text());
    style.key_separator = print(get_subscript(separators, Index{1}).get_text());
  }
  return print_json(object, style);
}

/// Implements `int` and `float`. Returns the default for a value that is not a number.
Value to_number(const Value& object, const Call& call) {
  const auto [fallback] = call.bind_parameters("default");
  const bool is_integer = call.name == "int";
  if (object.is<Undefined>()) object.throw_type_error("a number or a string");
  if (is_integer && object.is_integer()) return object.get_integer();
  double number = object.is_number() ? object.get_number() : NAN;
  if (object.is<Text>()) {
    const std::string digits = to_string(strip(object.get_text(), Side::both));
    const char* end = digits.data() + digits.size();
    if (std::from_chars(digits.data() + (digits.starts_with('+') ? 1 : 0), end, number).ptr != end) number = NAN;
  }
  if (std::isnan(number)) return fallback.or_else(is_integer ? Value(Index{0}) : Value(0.0));
  if (!is_integer) return number;
  const double limit = object.is<Text>() ? 0x1p53 : 0x1p63;  // Beyond 2^53, parsing a string rounds it.
  require(std::abs(number) < limit, "`int` is not supported for a number as large as {}", number);
  return static_cast<Index>(number);
}

/// Resolves an attribute path such as "function.name". Without a path, returns `item`.
Value get_by_path(Value item, const Value& path) {
  if (!path.is<Text>()) return path.is_given() ? get_subscript(item, path) : item;
  for (const Value& key : apply_method(path, {"split", {Text(U".")}}).get_items()) {
    item = get_subscript(item, to_number(key, {"int", {key}}));
  }
  return item;
}

Value join_filter(const Value& object, const Call& call) {
  const auto [separator, path] = call.bind_parameters("d", "attribute");
  Values parts = object.get_items();
  for (Value& part : parts) part = print(get_by_path(part, path));
  return apply_method(print(separator), {"join", {parts}});
}

/// Filters that return generators treat any false value, including none, as an empty list.
Values get_items_or_empty(const Value& object) { return object.is_true() ? object.get_items() : Values{}; }

/// Returns a call named by positional argument `index`, with the following arguments. The result refers to `name`.
Call make_inner_call(const Call& call, std::size_t index, std::string& name) {
  name = to_string(call.positional[index].get_text());
  return {name, {call.positional.begin() + index + 1, call.positional.end()}, call.named};
}

/// Implements `select`, `reject`, `selectattr` and `rejectattr`.
Value select_items(const Value& object, const Call& call) {
  const std::size_t path_count = call.name.ends_with("attr") ? 1 : 0;
  require(call.positional.size() >= path_count, "`{}` needs the name of an attribute", call.name);
  std::string name;
  const Call test = call.positional.size() > path_count ? make_inner_call(call, path_count, name) : Call{};
  Values items = get_items_or_empty(object);
  std::erase_if(items, [&](const Value& item) {
    const Value tested = path_count > 0 ? get_by_path(item, call.positional.front()) : item;
    return (name.empty() ? tested.is_true() : apply_test(tested, test)) == call.name.starts_with("reject");
  });
  return {std::move(items), Shape::generator};
}

Value map_items(const Value& object, const Call& call) {
  Values items = get_items_or_empty(object);
  if (call.positional.empty()) {
    const auto [path, fallback] = call.bind_parameters("attribute", "default");
    for (Value& item : items) item = get_by_path(item, path).or_else(fallback.is_given() ? fallback : Value());
  } else {
    std::string name;
    const Call filter = make_inner_call(call, 0, name);
    require(name != "map", "`map` of `map` is not supported");
    for (Value& item : items) item = apply_filter(item, filter);
  }
  return {std::move(items), Shape::generator};
}

/// Returns the key by which `item` is sorted or deduplicated.
Value get_sort_key(const Value& item, const Value& path, const Value& case_sensitive) {
  const Value key = get_by_path(item, path);
  return key.is<Text>() && !case_sensitive.is_true() ? apply_method(key, {"lower"}) : key;
}

Value sort_items(const Value& object, const Call& call) {
  const auto [reverse, case_sensitive, path] = call.bind_parameters("reverse", "case_sensitive", "attribute");
  Values items = object.get_items();
  const auto is_ordered_before = [symbol = reverse.is_true() ? ">" : "<"](const Value& left, const Value& right) {
    return !are_equal(left, right) && compare(symbol, left, right);
  };
  std::ranges::stable_sort(items, is_ordered_before,
                           [&](const Value& item) { return get_sort_key(item, path, case_sensitive); });
  return items;
}

Value sort_dict(const Value& object, const Call& call) {
  const auto [case_sensitive, by, reverse] = call.bind_parameters("case_sensitive", "by", "reverse");
  return sort_items(apply_method(object, {"items"}),
                    {call.name, {reverse, case_sensitive, Index{are_equal(by, Text(U"value"))}}});
}

/// Implements `min` and `max`.
Value find_extremum(const Value& object, const Call& call) {
  const auto [case_sensitive, path] = call.bind_parameters("case_sensitive", "attribute");
  return get_subscript(sort_items(object, {call.name, {call.name == "max", case_sensitive, path}}), Index{0});
}

Value unique_filter(const Value& object, const Call& call) {
  const auto [case_sensitive, path] = call.bind_parameters("case_sensitive", "attribute");
  Collection seen{Shape::dict};
  for (const Value& item : object.get_items()) {
    const Value key = get_sort_key(item, path, case_sensitive);
    if (find_entry(seen, key) != nullptr) continue;
    seen.items.push_back(key);
    seen.values.push_back(item);
  }
  return {std::move(seen.values), Shape::generator};
}

Value to_list(const Value& object) { return object.get_items(); }
Value get_first_item(const Value& object) { return get_subscript(to_list(object), Index{0}); }
Value get_last_item(const Value& object) { return get_subscript(to_list(object), object.get_length() - 1); }
Value get_value_length(const Value& object) { return object.get_length(); }
Value get_absolute_value(const Value& object) {
  return calculate("*", object, Index{std::signbit(object.get_number()) ? -1 : 1});
}

Value get_entries(const Value& object) {
  return {object.is<Undefined>() ? Values{} : apply_method(object, {"items"}).get_items(), Shape::generator};
}

Value reverse_items(const Value& object) {
  const Value result = get_slice(object.is<Text>() ? object : to_list(object), None{}, None{}, Index{-1});
  return object.is<Text>() || object.is(Shape::generator) ? result : Value(result.get_items(), Shape::generator);
}

const auto& get_filters() {
  static const std::map<std::string_view, Builtin> kFilters{
      {"abs", apply_without_arguments<get_absolute_value>},
      {"capitalize", apply_as_method},
      {"count", apply_without_arguments<get_value_length>},
      {"d", default_filter},
      {"default", default_filter},
      {"dictsort", sort_dict},
      {"first", apply_without_arguments<get_first_item>},
      {"float", to_number},
      {"indent", indent_filter},
      {"int", to_number},
      {"items", apply_without_arguments<get_entries>},
      {"join", join_filter},
      {"last", apply_without_arguments<get_last_item>},
      {"length", apply_without_arguments<get_value_length>},
      {"list", apply_without_arguments<to_list>},
      {"lower", apply_as_method},
      {"map", map_items},
      {"max", find_extremum},
      {"min", find_extremum},
      {"reject", select_items},
      {"rejectattr", select_items},
      {"replace", replace_filter},
      {"reverse", apply_without_arguments<reverse_items>},
      {"safe", apply_without_arguments<print>},
      {"select", select_items},
      {"selectattr", select_items},
      {"sort", sort_items},
      {"string", apply_without_arguments<print>},
      {"title", apply_without_arguments<to_title_case>},
      {"tojson", to_json},
      {"trim", trim_filter},
      {"unique", unique_filter},
      {"upper", apply_as_method},
  };
  return kFilters;
}

}  // namespace

Value apply_filter(const Value& object, const Call& call) {
  Budget::charge(1 + std::ssize(call.positional) + std::ssize(call.named), Budget::kStepCost);
  const auto filter = get_filters().find(call.name);
  require(filter != get_filters().end(), "the filter `{:.40}` is not supported", call.name);
  return filter->second(object, call);
}

}  // namespace rankwise::jinja
