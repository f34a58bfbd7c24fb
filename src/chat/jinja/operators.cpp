#include "chat/jinja/operators.hpp"

#include <cmath>
#include <optional>

#include "chat/jinja/printing.hpp"

namespace rankwise::jinja {
namespace {

bool is_sequence(const Value& value) { return value.is(Shape::list) || value.is(Shape::tuple); }

bool has_same_shape(const Value& left, const Value& right) {
  return left.is<Collection>() && right.is(left.as<Collection>()->shape);
}

bool contains(const Value& container, const Value& item) {
  if (container.is<Text>()) return find(container.get_text(), item.get_text()) != kNotFound;
  if (container.is(Shape::dict)) return find_entry(container.get_dict(), item) != nullptr;
  return std::ranges::any_of(container.get_items(), [&](const Value& other) { return are_equal(item, other); });
}

Index to_int64(__int128 number) {
  require(number == static_cast<Index>(number), "integers of over 64 bits are not supported");
  return static_cast<Index>(number);
}

/// As in Python, division rounds down, and a remainder has the divisor's sign.
Index calculate_integers(std::string_view symbol, __int128 left, __int128 right) {
  if (symbol == "+") return to_int64(left + right);
  if (symbol == "-") return to_int64(left - right);
  if (symbol == "*") return to_int64(left * right);
  if (symbol == "**") {
    Budget::charge(to_int64(right));
    Index power = 1;
    while (right-- > 0) power = to_int64(power * left);
    return power;
  }
  const __int128 remainder = (left % right + right) % right;
  return to_int64(symbol == "%" ? remainder : (left - remainder) / right);
}

double calculate_floats(std::string_view symbol, double left, double right) {
  if (symbol == "+") return left + right;
  if (symbol == "-") return left - right;
  if (symbol == "*") return left * right;
  if (symbol == "/") return left / right;
  if (symbol == "**") {
    const double power = std::pow(left, right);
    require(std::isfinite(power), "{} ** {} is not a finite real number", left, right);
    return power;
  }
  double remainder = std::fmod(left, right);
  if (remainder != 0 && (remainder < 0) != (right < 0)) remainder += right;
  if (symbol == "%") return std::copysign(remainder, right);
  return std::copysign(std::round((left - remainder) / right), left / right);
}

Value concatenate(const Value& left, const Value& right) {
  if (left.is<Text>()) return left.get_text() + right.get_text();
  Values items = left.get_items();
  for (const Value& item : right.get_items()) items.push_back(item);
  return {std::move(items), left.as<Collection>()->shape};
}

/// Returns a string, list or tuple whose element i is element `source(i)` of `object`.
Value gather(const Value& object, Index count, const auto& source) {
  Budget::charge(count, object.is<Text>() ? 1 : Budget::kStepCost);
  const auto from = [&]<class Sequence>(const Sequence& elements) {
    Sequence result;
    result.reserve(count);
    for (Index i = 0; i < count; ++i) result.push_back(elements[source(i)]);
    return result;
  };
  if (object.is<Text>()) return from(object.get_text());
  return {from(object.as<Collection>()->items), object.as<Collection>()->shape};
}

Value repeat(const Value& object, Index times) {
  const Index length = object.get_length();
  return gather(object, calculate_integers("*", length, std::max<Index>(times, 0)),
                [&](Index i) { return i % length; });
}

std::optional<Function> find_dict_method(const Value& object, const Value& name) {
  if (!object.is(Shape::dict) || !name.is<Text>()) return std::nullopt;
  for (const std::string_view method : {"get", "items", "keys", "values"}) {
    if (std::ranges::equal(name.get_text(), method, OriginInsensitiveTraits::eq)) return Function{method};
  }
  return std::nullopt;
}

}  // namespace

bool are_equal(const Value& left, const Value& right) {
  Budget::charge(2);
  if (left.is_number()) return right.is_number() && std::is_eq(get_ordering(left, right));
  if (left.is<Text>()) {
    return right.is<Text>() && left.get_length() == right.get_length() && std::is_eq(get_ordering(left, right));
  }
  if (has_same_shape(left, right)) {
    const Collection& first = *left.as<Collection>();
    const Collection& second = *right.as<Collection>();
    if (first.shape != Shape::dict) return std::ranges::equal(first.items, second.items, are_equal);
    return left.get_length() == right.get_length() &&
           std::ranges::equal(first.items, first.values, [&](const Value& key, const Value& value) {
             const Value* other = find_entry(second, key);
             return other != nullptr && are_equal(value, *other);
           });
  }
  if (left.is<Namespace>()) return right.is<Namespace>() && *left.as<Namespace>() == *right.as<Namespace>();
  return (left.is<None>() && right.is<None>()) || (left.is<Undefined>() && right.is<Undefined>());
}

std::partial_ordering get_ordering(const Value& left, const Value& right) {
  Budget::charge(2);
  if (left.is_integer() && right.is_integer()) return left.get_integer() <=> right.get_integer();
  if (left.is_number() && right.is_number()) return left.get_number() <=> right.get_number();
  if (left.is<Text>() && right.is<Text>()) {
    Budget::charge(std::min(left.get_length(), right.get_length()));
    return left.get_text() <=> right.get_text();
  }
  if (!is_sequence(left) || !has_same_shape(left, right)) {
    fail("cannot order {} and {}", left.describe(), right.describe());
  }
  const Values& first = left.as<Collection>()->items;
  const Values& second = right.as<Collection>()->items;
  const auto [one, other] = std::ranges::mismatch(first, second, are_equal);
  return one != first.end() && other != second.end() ? get_ordering(*one, *other) : first.size() <=> second.size();
}

bool compare(std::string_view symbol, const Value& left, const Value& right) {
  if (symbol == "==" || symbol == "!=") return are_equal(left, right) == (symbol == "==");
  if (symbol == "in" || symbol == "not in") return contains(right, left) == (symbol == "in");
  const std::partial_ordering result = get_ordering(left, right);
  return (std::is_eq(result) && symbol.ends_with('=')) ||
         (symbol.front() == '<' ? std::is_lt(result) : std::is_gt(result));
}

Value calculate(std::string_view symbol, const Value& left, const Value& right) {
  if (symbol == "~") return print(left) + print(right);
  if (left.is_number() && right.is_number()) {
    require(right.is_true() || (symbol.front() != '/' && symbol != "%"), "division by zero");
    const bool is_integer =
        left.is_integer() && right.is_integer() && symbol != "/" && (symbol != "**" || right.get_integer() >= 0);
    if (is_integer) return calculate_integers(symbol, left.get_integer(), right.get_integer());
    return calculate_floats(symbol, left.get_number(), right.get_number());
  }
  if (symbol == "+" && (left.is<Text>() ? right.is<Text>() : is_sequence(left) && has_same_shape(left, right))) {
    return concatenate(left, right);
  }
  if (symbol == "*" && (left.is<Text>() || is_sequence(left))) return repeat(left, right.get_integer());
  if (symbol == "*" && (right.is<Text>() || is_sequence(right))) return repeat(right, left.get_integer());
  fail("the operator {} is not supported between {} and {}", symbol, left.describe(), right.describe());
}

const Value* find_entry(const Collection& dict, const Value& key) {
  if (key.is(Shape::list) || key.is(Shape::dict)) key.throw_type_error("a key");
  const auto found = std::ranges::find_if(dict.items, [&](const Value& other) { return are_equal(key, other); });
  return found == dict.items.end() ? nullptr : &dict.values[found - dict.items.begin()];
}

Value make_dict(const Values& keys, const Values& values) {
  Collection dict{Shape::dict};
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (const Value* earlier = find_entry(dict, keys[i])) {
      dict.values[earlier - dict.values.data()] = values[i];
    } else {
      dict.items.push_back(keys[i]);
      dict.values.push_back(values[i]);
    }
  }
  return {std::move(dict.items), std::move(dict.values)};
}

Value get_subscript(const Value& object, const Value& key) {
  if (object.is<Undefined>()) object.throw_type_error("something with items or attributes");
  if (object.is(Shape::dict) && !key.is(Shape::list) && !key.is(Shape::dict)) {
    if (const Value* entry = find_entry(object.get_dict(), key)) return *entry;
    if (const auto method = find_dict_method(object, key)) return *method;
  } else if (object.is<Namespace>() && key.is<Text>()) {
    const Variables& members = **object.as<Namespace>();
    if (const auto member = members.find(to_string(key.get_text())); member != members.end()) return member->second;
  } else if (key.is_integer() && (object.is<Text>() || is_sequence(object) || object.is(Shape::view))) {
    const Index index = key.get_integer() + (key.get_integer() < 0 ? object.get_length() : 0);
    if (Range{0, object.get_length()}.contains(index)) {
      return object.is<Text>() ? Value(object.get_text().substr(index, 1)) : object.as<Collection>()->items[index];
    }
  }
  return Undefined{"an item"};
}

Value get_attribute(const Value& object, const Value& name) {
  const std::optional<Function> method = find_dict_method(object, name);
  return method ? *method : get_subscript(object, name);
}

Value get_slice(const Value& object, const Value& start, const Value& stop, const Value& step) {
  if (!object.is<Text>() && !is_sequence(object) && !object.is(Shape::view)) {
    object.throw_type_error("a string or a list");
  }
  const Index length = object.get_length();
  const Index stride = step.is<None>() ? 1 : std::clamp(step.get_integer(), -length - 1, length + 1);
  require(stride != 0, "a slice's step cannot be zero");
  const Range span = Range{0, length}.shift_by(stride < 0 ? -1 : 0);
  const auto resolve_bound = [&](const Value& bound, bool highest) {
    if (bound.is<None>()) return highest ? span.end : span.begin;
    return std::clamp(bound.get_integer() + (bound.get_integer() < 0 ? length : 0), span.begin, span.end);
  };
  const Index first = resolve_bound(start, stride < 0);
  const Index distance = (resolve_bound(stop, stride > 0) - first) * (stride < 0 ? -1 : 1);
  const Index count = ceil_div(std::max<Index>(distance, 0), std::abs(stride));
  return gather(object, count, [&](Index i) { return first + i * stride; });
}

}  // namespace rankwise::jinja
