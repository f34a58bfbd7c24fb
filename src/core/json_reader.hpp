#pragma once

// Checked conversion from JSON values to C++ values. Every typed JSON reader is built on it.

#include <fmt/format.h>

#include <cmath>
#include <concepts>
#include <limits>
#include <optional>
#include <string>
#include <utility>

#include "core/json.hpp"

namespace rankwise {

/// Returns `value` as a T, or nothing if it has another type or is outside T's range. T is bool, std::string, an
/// arithmetic type, or a std::vector of those. An integer may be written as 8.0, and a one-element list as its element.
template <class T>
std::optional<T> read_json_as(const Json& value) {
  if constexpr (std::same_as<T, bool>) {
    if (value.is_boolean()) return value.get<bool>();
  } else if constexpr (std::same_as<T, std::string>) {
    if (value.is_string()) return value.get<std::string>();
  } else if constexpr (std::floating_point<T>) {
    if (value.is_number() && std::abs(value.get<double>()) <= std::numeric_limits<T>::max()) return value.get<T>();
  } else if constexpr (std::integral<T>) {
    const auto narrow = [](auto integer) {
      return std::in_range<T>(integer) ? std::optional<T>(integer) : std::nullopt;
    };
    if (value.is_number_unsigned()) return narrow(value.get<std::uint64_t>());
    if (value.is_number_integer()) return narrow(value.get<std::int64_t>());
    // Above 2⁵³, the parser may have rounded the number.
    const std::optional<double> number = read_json_as<double>(value);
    if (number && std::abs(*number) <= 0x1p53 && std::trunc(*number) == *number) return narrow(std::llround(*number));
  } else if (!value.is_object()) {
    T elements;
    for (const Json& element : value) {
      auto converted = read_json_as<typename T::value_type>(element);
      if (!converted) return std::nullopt;
      elements.push_back(*std::move(converted));
    }
    return elements;
  }
  return std::nullopt;
}

/// Returns `value` as a T if it is in [min, max].
template <class T>
std::optional<T> read_json_as(const Json& value, T min, T max) {
  const std::optional<T> number = read_json_as<T>(value);
  return number && min <= *number && *number <= max ? number : std::nullopt;
}

/// Describes the values that `read_json_as<T>` accepts, to complete "must be ...".
template <class T>
std::string describe_json_type() {
  if constexpr (std::same_as<T, bool>) {
    return "true or false";
  } else if constexpr (std::same_as<T, std::string>) {
    return "a string";
  } else if constexpr (std::floating_point<T>) {
    return fmt::format("a finite float{} number", 8 * sizeof(T));
  } else if constexpr (std::integral<T>) {
    return fmt::format("a {}-bit integer", 8 * sizeof(T));
  } else {
    return "a list in which each element is " + describe_json_type<typename T::value_type>();
  }
}

template <class T>
std::string describe_json_type(T min, T max) {
  return fmt::format("{} from {} to {}", std::integral<T> ? "an integer" : "a number", min, max);
}

}  // namespace rankwise
