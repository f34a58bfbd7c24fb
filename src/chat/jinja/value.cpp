#include "chat/jinja/value.hpp"

#include <array>

namespace rankwise::jinja {

Value::Value(Text text) {
  Budget::charge(Budget::kStepCost + std::ssize(text));
  data_ = std::make_shared<const Text>(std::move(text));
}

Value::Value(Values items, Shape shape) : Value(Collection{shape, std::move(items)}) {}

Value::Value(Values keys, Values values) : Value(Collection{Shape::dict, std::move(keys), std::move(values)}) {}

Value::Value(Collection collection) {
  constexpr int kMaxDepth = 100;  // Printing, comparing and destroying a value are recursive.
  for (const Values* part : {&collection.items, &collection.values}) {
    Budget::charge(1 + std::ssize(*part), Budget::kStepCost);
    for (const Value& item : *part) {
      if (const auto* inner = item.as<Collection>()) collection.depth = std::max(collection.depth, inner->depth + 1);
    }
  }
  require(collection.depth <= kMaxDepth, "a value is nested over {} deep", kMaxDepth);
  data_ = std::make_shared<const Collection>(std::move(collection));
}

bool Value::is_true() const {
  if (is_number()) return get_number() != 0;
  if (is(Shape::generator)) return true;
  return is<Text>() || is<Collection>() ? get_length() > 0 : is_given();
}

const Text& Value::get_text() const {
  if (!is<Text>()) throw_type_error("a string");
  return *as<Text>();
}

Index Value::get_integer() const {
  if (!is_integer()) throw_type_error("an integer");
  return is<bool>() ? Index{*as<bool>()} : *as<Index>();
}

double Value::get_number() const {
  if (!is_number()) throw_type_error("a number");
  return is<double>() ? *as<double>() : static_cast<double>(get_integer());
}

const Collection& Value::get_dict() const {
  if (!is(Shape::dict)) throw_type_error("a dict");
  return *as<Collection>();
}

Values Value::get_items() const {
  if (const auto* collection = as<Collection>()) {
    Budget::charge(std::ssize(collection->items), Budget::kStepCost);
    return collection->items;
  }
  Budget::charge(get_length(), Budget::kStepCost);
  Values characters;
  for (Index i = 0; i < get_length(); ++i) characters.emplace_back(get_text().substr(i, 1));
  return characters;
}

Index Value::get_length() const {
  if (is<Undefined>()) return 0;
  if (is<Text>()) return std::ssize(get_text());
  if (!is<Collection>() || is(Shape::generator)) throw_type_error("a string, a list or a dict");
  return std::ssize(as<Collection>()->items);
}

std::string Value::describe() const {
  constexpr std::array kTypes{"",        "none",       "a boolean",   "an integer",
                              "a float", "a function", "a namespace", "a string"};
  constexpr std::array kShapes{"a list", "a tuple", "a view", "a generator", "a dict"};
  if (is<Undefined>()) return fmt::format("{} (which is undefined)", as<Undefined>()->name);
  return is<Collection>() ? kShapes[static_cast<int>(as<Collection>()->shape)] : kTypes[data_.index()];
}

void Value::throw_type_error(std::string_view expected) const { fail("expected {}, not {}", expected, describe()); }

}  // namespace rankwise::jinja
