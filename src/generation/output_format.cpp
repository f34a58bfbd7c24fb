#include "generation/output_format.hpp"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "generation/request_json.hpp"

namespace rankwise {
namespace {

constexpr std::array kUnsupportedKeywords{"not",          "if",       "dependentRequired", "dependentSchemas",
                                          "dependencies", "contains", "$dynamicRef",       "$recursiveRef"};
/// xgrammar follows one of these, and ignores any constraint beside it.
constexpr std::array kExclusiveKeywords{"$ref", "anyOf", "oneOf", "allOf"};
/// It infers the type from these.
constexpr std::array kStructureKeywords{"properties", "additionalProperties", "unevaluatedProperties",
                                        "items",      "prefixItems",          "unevaluatedItems"};
/// It ignores these unless it knows the type.
constexpr std::array kTypedKeywords{"required",         "patternProperties", "propertyNames", "minProperties",
                                    "maxProperties",    "minItems",          "maxItems",      "minLength",
                                    "maxLength",        "pattern",           "minimum",       "maximum",
                                    "exclusiveMinimum", "exclusiveMaximum",  "multipleOf"};

/// Returns the first of `keywords` that `schema` has, other than `excluded`, or null.
const char* find_keyword(const Json& schema, const auto& keywords, std::string_view excluded = {}) {
  const auto found = std::ranges::find_if(keywords, [&](auto key) { return key != excluded && schema.contains(key); });
  return found != keywords.end() ? *found : nullptr;
}

/// Only in an ASCII pattern does xgrammar keep a wildcard from matching a quote or a control character.
void validate_pattern(std::string_view pattern) {
  const bool is_ascii = std::ranges::all_of(pattern, [](unsigned char byte) { return byte >= ' ' && byte <= '~'; });
  const bool has_wildcard = std::ranges::any_of(std::array{".", "[^", "\\s", "\\S", "\\W", "\\D"},
                                                [&](const char* wildcard) { return pattern.contains(wildcard); });
  require(is_ascii || !has_wildcard, "a 'pattern' with a wildcard must be ASCII; write other characters as \\uXXXX");
}

void validate_keywords(const Json& schema) {
  if (const char* keyword = find_keyword(schema, kUnsupportedKeywords)) fail("'{}' is not supported", keyword);
  require(schema.value("uniqueItems", Json()) != true, "'uniqueItems' is not supported");
  if (const Json pattern = schema.value("pattern", Json()); pattern.is_string())
    validate_pattern(pattern.get<std::string>());
  const char* const structure = find_keyword(schema, kStructureKeywords);
  const char* const typed = find_keyword(schema, kTypedKeywords);
  if (const char* exclusive = find_keyword(schema, kExclusiveKeywords)) {
    for (const char* sibling : {structure, typed, find_keyword(schema, kExclusiveKeywords, exclusive)}) {
      if (sibling != nullptr) fail("'{}' is not supported beside '{}'; move it inside", sibling, exclusive);
    }
  }
  if (typed != nullptr && structure == nullptr && !schema.contains("type")) fail("'{}' needs a 'type'", typed);
  if (!schema.contains("required")) return;
  for (const Json& name : schema["required"]) {
    require(name.is_string() && schema.contains("properties") && schema["properties"].contains(name.get<std::string>()),
            "the required property {:.60} is not in 'properties'", serialize_json(name));
  }
}

std::optional<OutputFormat> read_response_format(Json value) {
  constexpr const char* kKey = "response_format";
  const Json type = value.is_object() ? value.value("type", Json()) : Json();
  if (value.is_null() || type == "text") return std::nullopt;
  if (type == "json_object") return OutputFormat{.definition = {{"type", "object"}}, .parameter = kKey};
  if (type != "json_schema" || !value["json_schema"].contains("schema")) {
    throw_invalid_field(kKey, R"(must have the type "text" or "json_object", or be )"
                              R"({"type": "json_schema", "json_schema": {"schema": {...}}})");
  }
  return OutputFormat{.definition = std::move(value["json_schema"]["schema"]), .parameter = kKey};
}

}  // namespace

std::optional<OutputFormat> read_output_format(JsonFields& fields) {
  using enum OutputFormat::Kind;
  std::vector<OutputFormat> formats;
  if (auto format = read_response_format(fields.take_value("response_format"))) formats.push_back(*std::move(format));
  if (fields.has_value("structured_outputs")) {
    JsonFields options(fields.take_value("structured_outputs"), "'structured_outputs'");
    if (options.take_boolean("json_object").value_or(false)) options.set_value("json", {{"type", "object"}});
    for (const auto& [key, kind] :
         {std::pair{"json", json_schema}, {"regex", regex}, {"choice", choice}, {"grammar", grammar}}) {
      if (Json value = options.take_verbatim(key); !value.is_null()) formats.push_back({kind, std::move(value)});
    }
    reject_unsupported_fields(options);
  }
  if (formats.size() > 1) throw_invalid_field("structured_outputs", "and 'response_format' may give only one format");
  return formats.empty() ? std::nullopt : std::optional(std::move(formats.front()));
}

void validate_json_schema(const Json& schema) {
  if (!schema.is_object()) return;
  validate_keywords(schema);
  for (const auto& [keyword, value] : schema.items()) {
    const auto is_one_of = [&](std::initializer_list<const char*> names) {
      return std::ranges::contains(names, keyword);
    };
    if (is_one_of(
            {"properties", "patternProperties", "$defs", "definitions", "prefixItems", "anyOf", "oneOf", "allOf"})) {
      std::ranges::for_each(value, validate_json_schema);
    } else if (keyword == "propertyNames" && value.is_object()) {
      Json typed_value = value;
      typed_value.emplace("type", "string");
      validate_json_schema(typed_value);
    } else if (std::ranges::contains(kStructureKeywords, keyword)) {
      validate_json_schema(value);
    }
  }
}

}  // namespace rankwise
