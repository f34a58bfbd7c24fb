#pragma once

#include <array>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "chat/jinja/value.hpp"

namespace rankwise::jinja {

/// A call's name and arguments.
struct Call {
  std::string_view name;
  Values positional;
  std::vector<std::pair<std::string_view, Value>> named;

  /// Stores each parameter's argument in `values`, or leaves it undefined. Throws for any other argument.
  void bind(std::span<const std::string_view> parameters, std::span<Value> values) const;
  template <class... Names>
  std::array<Value, sizeof...(Names)> bind_parameters(Names... names) const {
    std::array<Value, sizeof...(Names)> values;
    bind(std::array<std::string_view, sizeof...(Names)>{names...}, values);
    return values;
  }
};

/// A filter or a method.
using Builtin = Value (*)(const Value& object, const Call& call);

// Each throws an error that names an unimplemented filter, method, test or function.
Value apply_filter(const Value& object, const Call& call);
Value apply_method(const Value& object, const Call& call);
bool apply_test(const Value& object, const Call& call);
/// For `namespace`, returns a dict of the initial members.
Value apply_function(const Call& call);

bool is_builtin_function(std::string_view name);

}  // namespace rankwise::jinja
