#pragma once

// Python's operators.

#include <compare>
#include <string_view>

#include "chat/jinja/value.hpp"

namespace rankwise::jinja {

bool are_equal(const Value& left, const Value& right);
/// Throws if the values cannot be ordered.
std::partial_ordering get_ordering(const Value& left, const Value& right);
/// Applies `== != < <= > >=`, `in` or `not in`.
bool compare(std::string_view symbol, const Value& left, const Value& right);
/// Applies `+ - * / // % **` or `~`. Throws if an integer result overflows 64 bits.
Value calculate(std::string_view symbol, const Value& left, const Value& right);

/// Returns null if `key` is absent.
const Value* find_entry(const Collection& dict, const Value& key);
/// A duplicate key keeps its first position and its last value.
Value make_dict(const Values& keys, const Values& values);

/// Returns `object[key]`, or undefined if there is no such item.
Value get_subscript(const Value& object, const Value& key);
/// Returns `object.name`. Like `get_subscript`, but a dict's methods take precedence over its entries.
Value get_attribute(const Value& object, const Value& name);
Value get_slice(const Value& object, const Value& start, const Value& stop, const Value& step);

}  // namespace rankwise::jinja
