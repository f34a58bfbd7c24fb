#pragma once

#include <optional>

#include "chat/jinja/value.hpp"

namespace rankwise::jinja {

/// Python's `str`.
Text print(const Value& value);

/// The options of Python's `json.dumps`.
struct JsonStyle {
  bool ascii_only = false;
  std::optional<Text> indent;
  Text item_separator = U", ";
  Text key_separator = U": ";
  bool sort_keys = false;
};

Text print_json(const Value& value, const JsonStyle& style);

}  // namespace rankwise::jinja
