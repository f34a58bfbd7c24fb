#include "loader/config.hpp"

#include <utility>

#include "core/json_reader.hpp"

namespace rankwise {

Config::Config(const std::filesystem::path& path) : Config(read_json(path), path.string()) {}

Config::Config(Json json, std::string origin)
    : json_(std::make_shared<const Json>(std::move(json))), origin_(std::move(origin)) {}

Config Config::with_defaults(std::initializer_list<std::pair<std::string_view, int>> defaults) const {
  Json json = *json_;
  for (const auto& [key, value] : defaults) json.emplace(key, value);
  return {std::move(json), origin_};
}

Config Config::with_defaults(const Config& defaults) const {
  if (empty()) return defaults;
  Json json = *defaults.json_;
  json.update(*json_);
  return {std::move(json), origin_};
}

bool Config::is_empty(std::string_view key) const { return !has(key) || json_->at(key).empty(); }

bool Config::has(std::string_view key) const { return json_->contains(key) && !json_->at(key).is_null(); }

bool Config::is_null(std::string_view key) const { return json_->contains(key) && !has(key); }

bool Config::empty() const { return json_->empty(); }

template <class T>
std::optional<T> Config::find(std::string_view key) const {
  if (!has(key)) return std::nullopt;
  std::optional<T> value = read_json_as<T>(json_->at(key));
  if (!value) throw_invalid_value(key, "must be " + describe_json_type<T>());
  return value;
}

template std::optional<bool> Config::find(std::string_view) const;
template std::optional<int> Config::find(std::string_view) const;
template std::optional<double> Config::find(std::string_view) const;
template std::optional<std::string> Config::find(std::string_view) const;
template std::optional<std::vector<int>> Config::find(std::string_view) const;
template std::optional<std::vector<double>> Config::find(std::string_view) const;
template std::optional<std::vector<std::vector<double>>> Config::find(std::string_view) const;
template std::optional<std::vector<std::string>> Config::find(std::string_view) const;

template <class T>
T Config::get_in_range(std::string_view key, T min, T max) const {
  require_key(key);
  if (const std::optional<T> value = read_json_as(json_->at(key), min, max)) return *value;
  throw_invalid_value(key, "must be " + describe_json_type(min, max));
}

template int Config::get_in_range(std::string_view, int, int) const;
template Index Config::get_in_range(std::string_view, Index, Index) const;
template double Config::get_in_range(std::string_view, double, double) const;

int Config::get_positive_int(std::string_view key, std::optional<int> fallback) const {
  if (fallback && !has(key)) return *fallback;
  const int value = get<int>(key);
  if (value <= 0) throw_invalid_value(key, "must be positive");
  return value;
}

double Config::get_positive_number(std::string_view key, std::optional<double> fallback) const {
  if (fallback && !has(key)) return *fallback;
  const auto value = get<double>(key);
  if (value <= 0) throw_invalid_value(key, "must be positive");
  return value;
}

Config Config::get_section(std::string_view key) const {
  if (has(key) && !json_->at(key).is_object()) throw_invalid_value(key, "must be an object");
  return {has(key) ? json_->at(key) : Json::object(), fmt::format("{}, under \"{}\",", origin_, key)};
}

std::vector<Config> Config::get_section_list(std::string_view key) const {
  require_key(key);
  const Json& elements = json_->at(key);
  if (!elements.is_array() || !std::ranges::all_of(elements, &Json::is_object)) {
    throw_invalid_value(key, "must be a list of objects");
  }
  std::vector<Config> sections;
  for (const Json& element : elements) sections.emplace_back(element, fmt::format("{}, under \"{}\",", origin_, key));
  return sections;
}

std::vector<std::string> Config::list_keys() const {
  std::vector<std::string> keys;
  for (const auto& item : json_->items()) keys.push_back(item.key());
  return keys;
}

void Config::require_key(std::string_view key) const { require(has(key), "{} lacks \"{}\"", origin_, key); }

void Config::throw_invalid_value(std::string_view key, std::string_view reason) const {
  fail("{} sets \"{}\" to {:.80}, which {}", origin_, key, has(key) ? json_->at(key).dump() : "null", reason);
}

std::vector<Token> read_stop_tokens(const std::filesystem::path& directory) {
  for (const char* name : {"generation_config.json", "config.json"}) {
    if (!std::filesystem::exists(directory / name)) continue;
    const Config config(directory / name);
    if (auto tokens = config.find<std::vector<Token>>("eos_token_id")) return *tokens;
    if (auto tokens = config.get_section("text_config").find<std::vector<Token>>("eos_token_id")) return *tokens;
  }
  return {};
}

}  // namespace rankwise
