#pragma once

// Parses numbers from strings and environment variables.

#include <charconv>
#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>

namespace rankwise {

/// Returns nothing unless all of `text` is a number that fits in T. `base` is optional, and applies to integers.
template <class T>
std::optional<T> parse_number(std::string_view text, auto... base) {
  T number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number, base...);
  return error == std::errc{} && end == text.end() ? std::optional(number) : std::nullopt;
}

/// Returns `fallback` if the variable is unset or empty.
inline std::string get_environment_variable(const char* name, const std::string& fallback = {}) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : fallback;
}

template <class T>
std::optional<T> get_environment_number(const char* name) {
  return parse_number<T>(get_environment_variable(name));
}

}  // namespace rankwise
