#include "core/json.hpp"

#include <limits>

#include "core/error.hpp"
#include "core/files.hpp"
#include "core/json_reader.hpp"

namespace rankwise {

Json read_json(const std::filesystem::path& path) {
  const std::string text = read_file(path);
  reject_lfs_pointer(path, text);
  Json json;
  try {
    json = parse_json(text);
  } catch (const std::exception& error) {
    fail("{} is not valid JSON: {}", path.string(), error.what());
  }
  require(json.is_object(), "{} must contain a JSON object, got a JSON {}", path.string(), json.type_name());
  return json;
}

std::string serialize_json(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

std::string serialize_sorted_json(const Json& json) {
  return nlohmann::json(json).dump(-1, ' ', false, Json::error_handler_t::replace);
}

Json make_json_object(const std::map<std::string, Json>& entries) {
  return Json::object_t(entries.begin(), entries.end());
}

Index to_index(const Json& value) {
  if (const auto index = read_json_as<Index>(value, 0, std::numeric_limits<Index>::max())) return *index;
  fail("{:.40} is not a size or an offset: expected a non-negative integer", value.dump());
}

Range to_range(const Json& value) {
  if (value.size() != 2 || to_index(value.at(0)) > to_index(value.at(1))) {
    fail("{:.40} is not a range [begin, end]", value.dump());
  }
  return {to_index(value[0]), to_index(value[1])};
}

}  // namespace rankwise
