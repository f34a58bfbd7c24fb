#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "generation/json_fields.hpp"

namespace rankwise {

/// The language that a reply's text must belong to.
struct OutputFormat {
  enum class Kind : std::uint8_t { json_schema, regex, choice, grammar };

  Kind kind = Kind::json_schema;
  /// A schema or its JSON text, a pattern, a list of strings, or the text of an EBNF grammar.
  Json definition;
  std::string_view parameter = "structured_outputs";  ///< The field that errors name.
};

/// Reads OpenAI's "response_format" or vLLM's "structured_outputs", if either constrains the output.
std::optional<OutputFormat> read_output_format(JsonFields& fields);

/// Throws if `schema` has a keyword that the grammar would not enforce.
void validate_json_schema(const Json& schema);

}  // namespace rankwise
