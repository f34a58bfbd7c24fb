#pragma once

#include "generation/json_fields.hpp"
#include "generation/text_processor.hpp"

namespace rankwise {

/// The fields of a chat request that determine its prompt, and the tool calls to parse.
struct ChatInput {
  Json messages;
  Json template_kwargs;  ///< An object, which includes the tools.
  Json tools;            ///< Null if there are none, or if "tool_choice" is "none". Only the callable ones.
  bool allows_parallel_calls = true;
  CallConstraint call_constraint = CallConstraint::none;
};

/// Reads "messages", the tool fields, and the fields that become template variables. Throws a `RequestError` for one
/// that the model's template cannot honor.
ChatInput read_chat_input(JsonFields& fields, const TextProcessor& processor);

}  // namespace rankwise
