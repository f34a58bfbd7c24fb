#pragma once

// Converts the argument syntaxes of tool formats to JSON.

#include <set>
#include <string>
#include <string_view>

#include "core/json.hpp"

namespace rankwise {

/// What a tool's JSON Schema says about one argument.
struct ArgumentSchema {
  std::set<std::string> types;      ///< Empty if the schema does not restrict them.
  bool has_fixed_spelling = false;  ///< Whitespace around the value is then padding.

  bool is_free_text() const { return !has_fixed_spelling && types == std::set<std::string>{"string"}; }
};

/// `function` is a tool's definition.
ArgumentSchema read_argument_schema(const Json& function, const std::string& key);

/// Converts an argument's unquoted `text` to JSON. It becomes a string unless it is a JSON value or a Python constant,
/// and also if `schema` allows a string but not that value.
std::string convert_argument_value(std::string_view text, const ArgumentSchema& schema);

/// Converts text that is JSON except for bare keys, Python constants, and `string_delimiter` around unescaped strings.
std::string convert_relaxed_json(std::string_view text, std::string_view string_delimiter);

/// Returns the content of the JSON string literal for `text`, without quotes or any `kSpecialTokenPrefix`.
std::string escape_json_string(std::string_view text);

/// Returns `text` without leading and trailing ASCII whitespace.
std::string_view trim_whitespace(std::string_view text);

}  // namespace rankwise
