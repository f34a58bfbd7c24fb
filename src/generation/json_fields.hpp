#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "core/json.hpp"

namespace rankwise {

/// A JSON object whose fields are removed as they are read, so that none is ignored. A null, "", [] or {} is the same
/// as an absent field. A value of the wrong type or range is a `RequestError`.
class JsonFields {
 public:
  /// `description` names the object in errors.
  JsonFields(Json object, std::string_view description);
  static JsonFields parse(std::string_view text, std::string_view description);

  void set_value(const std::string& key, Json value) { object_[key] = std::move(value); }
  bool has_value(const std::string& key) const;
  /// Returns null for an absent field.
  Json take_value(const std::string& key);
  /// Like `take_value`, but an empty value stays as it is.
  Json take_verbatim(const std::string& key);
  void discard_if_equal(const std::string& key, const Json& value);
  std::optional<bool> take_boolean(const std::string& key);
  std::optional<Index> take_integer(const std::string& key, Index min, Index max);
  std::optional<float> take_number(const std::string& key);
  std::optional<std::string> take_string(const std::string& key);

  /// Throws for any field that has not been read, unless `default_values` lists its value under its key.
  void reject_remaining(const Json& default_values = Json::object()) const;

 private:
  template <class T>
  std::optional<T> take_as(const std::string& key, auto... bounds);

  Json object_;
};

/// Throws a `RequestError` that reads "'`key`' `requirement`".
[[noreturn]] void throw_invalid_field(std::string_view key, std::string_view requirement);

}  // namespace rankwise
