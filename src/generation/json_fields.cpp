#include "generation/json_fields.hpp"

#include <algorithm>
#include <utility>

#include "core/json_reader.hpp"
#include "generation/request_error.hpp"

namespace rankwise {
namespace {

bool is_empty_value(const Json& value) {
  return value.is_string() ? value.get_ref<const std::string&>().empty() : value.empty();
}

}  // namespace

JsonFields::JsonFields(Json object, std::string_view description) : object_(std::move(object)) {
  require(object_.is_object(), "{} should be a JSON object, not a JSON {}", description, object_.type_name());
}

JsonFields JsonFields::parse(std::string_view text, std::string_view description) {
  Json object;
  try {
    object = parse_json(text);
  } catch (const Error& error) {
    fail("{} is not valid JSON: {:.200}", description, error.what());
  }
  return {std::move(object), description};
}

bool JsonFields::has_value(const std::string& key) const {
  const auto field = object_.find(key);
  return field != object_.end() && !is_empty_value(*field);
}

Json JsonFields::take_value(const std::string& key) { return has_value(key) ? take_verbatim(key) : Json(); }

Json JsonFields::take_verbatim(const std::string& key) {
  const auto field = object_.find(key);
  return field == object_.end() ? Json() : std::exchange(*field, nullptr);
}

void JsonFields::discard_if_equal(const std::string& key, const Json& value) {
  if (const auto field = object_.find(key); field != object_.end() && *field == value) *field = nullptr;
}

template <class T>
std::optional<T> JsonFields::take_as(const std::string& key, auto... bounds) {
  const Json value = take_value(key);
  if (value.is_null()) return std::nullopt;
  if (std::optional<T> converted = read_json_as<T>(value, bounds...)) return converted;
  throw_invalid_field(key, "must be " + describe_json_type<T>(bounds...));
}

std::optional<bool> JsonFields::take_boolean(const std::string& key) { return take_as<bool>(key); }

std::optional<Index> JsonFields::take_integer(const std::string& key, Index min, Index max) {
  return take_as<Index>(key, min, max);
}

std::optional<float> JsonFields::take_number(const std::string& key) { return take_as<float>(key); }

std::optional<std::string> JsonFields::take_string(const std::string& key) { return take_as<std::string>(key); }

void JsonFields::reject_remaining(const Json& default_values) const {
  for (const auto& [key, value] : object_.get_ref<const Json::object_t&>()) {
    if (is_empty_value(value)) continue;
    const auto allowed = default_values.find(key);
    if (allowed == default_values.end()) throw_invalid_field(key, "is not supported here; remove it");
    if (std::find(allowed->begin(), allowed->end(), value) == allowed->end()) {
      throw_invalid_field(key, fmt::format("is not supported; remove it, or set it to {}", allowed->front().dump()));
    }
  }
}

void throw_invalid_field(std::string_view key, std::string_view requirement) {
  const std::string name = fmt::format("{:.60}", key);
  throw RequestError(fmt::format("'{}' {}", name, requirement), name);
}

}  // namespace rankwise
