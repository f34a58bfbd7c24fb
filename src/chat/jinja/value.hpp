#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "chat/jinja/budget.hpp"
#include "chat/jinja/text.hpp"

namespace rankwise::jinja {

struct Node;
class Value;
using Values = std::vector<Value>;
using Variables = std::map<std::string, Value, std::less<>>;

/// Prints as an empty string, is false and has no items. Most other uses throw an error that includes `name`.
struct Undefined {
  std::string_view name = "a value";
};

struct None {};

/// A macro, or a built-in function if `definition` is null.
struct Function {
  std::string_view name;
  const Node* definition = nullptr;
};

/// The only mutable value. The evaluator owns the variables, so a reference cycle cannot leak.
using Namespace = Variables*;

/// A view, such as `range(3)`, cannot be printed. A generator, as from `select`, also has no length, and is true.
enum class Shape : std::uint8_t { list, tuple, view, generator, dict };

struct Collection {
  Shape shape;
  Values items;   ///< The elements, or a dict's keys in insertion order.
  Values values;  ///< A dict's values; otherwise empty.
  int depth = 1;
};

/// An immutable Python value that is cheap to copy. Constructing one charges the `Budget`.
class Value {
 public:
  Value() = default;
  template <class T>
    requires std::same_as<T, Undefined> || std::same_as<T, None> || std::same_as<T, bool> || std::same_as<T, Index> ||
             std::same_as<T, double> || std::same_as<T, Function> || std::same_as<T, Namespace>
  Value(T scalar) : data_(scalar) {}
  Value(Text text);
  Value(TextView text) : Value(Text(text)) {}
  Value(Values items, Shape shape = Shape::list);
  /// Constructs a dict. `keys` must be distinct.
  Value(Values keys, Values values);

  /// Returns null if the value has another type.
  template <class T>
  const T* as() const {
    if constexpr (std::same_as<T, Text> || std::same_as<T, Collection>) {
      const auto* shared = std::get_if<std::shared_ptr<const T>>(&data_);
      return shared != nullptr ? shared->get() : nullptr;
    } else {
      return std::get_if<T>(&data_);
    }
  }
  template <class T>
  bool is() const {
    return as<T>() != nullptr;
  }
  bool is(Shape shape) const { return is<Collection>() && as<Collection>()->shape == shape; }
  /// As in Python, `true` and `false` are integers.
  bool is_integer() const { return is<Index>() || is<bool>(); }
  bool is_number() const { return is_integer() || is<double>(); }
  bool is_true() const;
  /// Returns true if an optional argument was passed, and is not none.
  bool is_given() const { return !is<Undefined>() && !is<None>(); }
  Value or_else(const Value& fallback) const { return is<Undefined>() ? fallback : *this; }

  // Each getter throws if the value has another type.
  const Text& get_text() const;
  Index get_integer() const;
  double get_number() const;
  const Collection& get_dict() const;
  /// Returns the items that a loop iterates over.
  Values get_items() const;
  Index get_length() const;

  /// Returns text for error messages, such as "a string" or "x (which is undefined)".
  std::string describe() const;
  [[noreturn]] void throw_type_error(std::string_view expected) const;

 private:
  explicit Value(Collection collection);

  std::variant<Undefined, None, bool, Index, double, Function, Namespace, std::shared_ptr<const Text>,
               std::shared_ptr<const Collection>>
      data_;
};

}  // namespace rankwise::jinja
