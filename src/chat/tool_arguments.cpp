#include "chat/tool_arguments.hpp"

#include <algorithm>

#include "chat/tool_format.hpp"
#include "core/error.hpp"

namespace rankwise {
namespace {

const Json& get_member(const Json& object, std::string_view key) {
  static const Json null;
  return object.contains(key) ? object[key] : null;
}

/// `references` holds those that have been followed.
void collect_schema_types(const Json& schema, const Json& root, std::set<std::string>& references,
                          ArgumentSchema& result) {
  std::set<std::string>& types = result.types;
  for (const Json& type : get_member(schema, "type")) {
    if (type.is_string()) types.insert(type == "integer" ? "number" : type.get<std::string>());
  }
  for (const Json& value : get_member(schema, "enum")) types.insert(value.type_name());
  if (schema.contains("const")) types.insert(schema["const"].type_name());
  for (const char* key : {"enum", "const", "pattern", "format"}) result.has_fixed_spelling |= schema.contains(key);
  for (const char* key : {"anyOf", "oneOf", "allOf"}) {
    for (const Json& alternative : get_member(schema, key)) collect_schema_types(alternative, root, references, result);
  }
  const auto* const reference = get_member(schema, "$ref").get_ptr<const std::string*>();
  for (const std::string key : {"$defs", "definitions"}) {
    const std::string prefix = "#/" + key + "/";
    if (reference == nullptr || !reference->starts_with(prefix) || references.size() >= kMaxJsonDepth ||
        !references.insert(*reference).second)
      continue;
    collect_schema_types(get_member(get_member(root, key), reference->substr(prefix.size())), root, references, result);
  }
}

std::string_view convert_python_constant(std::string_view text) {
  if (text == "True") return "true";
  if (text == "False") return "false";
  return text == "None" ? "null" : text;
}

std::string quote_json_string(std::string_view text) { return '"' + escape_json_string(text) + '"'; }

}  // namespace

ArgumentSchema read_argument_schema(const Json& function, const std::string& key) {
  ArgumentSchema schema;
  std::set<std::string> references;
  const Json& parameters = get_member(function, "parameters");
  collect_schema_types(get_member(get_member(parameters, "properties"), key), parameters, references, schema);
  return schema;
}

std::string convert_argument_value(std::string_view text, const ArgumentSchema& schema) {
  const std::set<std::string>& types = schema.types;
  if (schema.has_fixed_spelling) text = trim_whitespace(text);
  try {
    const Json value = parse_json(convert_python_constant(trim_whitespace(text)));
    const bool is_text = types.contains("string") && (value.is_string() || !types.contains(value.type_name()));
    return is_text ? quote_json_string(text) : value.dump();
  } catch (const Error&) {
    return quote_json_string(text);
  }
}

std::string convert_relaxed_json(std::string_view text, std::string_view string_delimiter) {
  std::string json;
  while (!(text = trim_whitespace(text)).empty()) {
    if (text.starts_with(string_delimiter)) {
      text.remove_prefix(string_delimiter.size());
      const std::string_view string = text.substr(0, text.find(string_delimiter));
      json += quote_json_string(string);
      text.remove_prefix(std::min(text.size(), string.size() + string_delimiter.size()));
      continue;
    }
    const std::size_t length = std::clamp<std::size_t>(text.find_first_of("{}[],:"), 1, text.size());
    const std::string_view lexeme = trim_whitespace(text.substr(0, length));
    text.remove_prefix(length);
    json += text.starts_with(':') ? quote_json_string(lexeme) : convert_python_constant(lexeme);
  }
  return json;
}

std::string escape_json_string(std::string_view text) {
  std::string unmarked(text);
  std::erase(unmarked, kSpecialTokenPrefix);
  const std::string literal = serialize_json(Json(std::move(unmarked)));
  return literal.substr(1, literal.size() - 2);
}

std::string_view trim_whitespace(std::string_view text) {
  constexpr std::string_view kWhitespaceBytes = " \t\r\n";
  text = text.substr(0, text.find_last_not_of(kWhitespaceBytes) + 1);
  return text.substr(std::min(text.size(), text.find_first_not_of(kWhitespaceBytes)));
}

}  // namespace rankwise
