#include "generation/chat_json.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <set>
#include <utility>

namespace rankwise {
namespace {

constexpr std::size_t kMaxTools = 1024;

void validate_tool(const Json& tool) {
  const bool is_function = tool.contains("function") && tool["function"].contains("name") &&
                           tool["function"]["name"].is_string() && tool.value("type", Json()) == "function";
  if (!is_function) {
    throw_invalid_field("tools", R"(must contain only functions: {"type": "function", "function": {"name": "..."}})");
  }
  const Json& function = tool["function"];
  if (function.contains("parameters") && !function["parameters"].is_object() && !function["parameters"].is_null()) {
    throw_invalid_field("tools", "must have a JSON Schema object as each function's 'parameters'");
  }
}

/// Returns the one of `tools` that `reference` names, in the form of chat completions or of the Responses API.
const Json& find_referenced_tool(const Json& tools, const Json& reference) {
  const Json& function = reference.contains("function") ? reference["function"] : reference;
  const auto tool = std::ranges::find_if(tools, [&](const Json& each) {
    return function.contains("name") && function["name"] == each["function"]["name"];
  });
  if (tool == tools.end()) throw_invalid_field("tool_choice", "must name only functions that are in 'tools'");
  return *tool;
}

/// Reduces `input.tools` to those that `choice` lets the model call.
void apply_tool_choice(Json choice, ChatInput& input) {
  const Json type = choice.is_object() ? choice.value("type", Json()) : Json();
  if (type == "function") {
    input.tools = Json::array({find_referenced_tool(input.tools, choice)});
    input.allows_parallel_calls = false;
    choice = "required";
  } else if (type == "allowed_tools") {
    Json allowed = choice.value("allowed_tools", choice);
    if (!allowed.contains("tools") || allowed["tools"].empty() || allowed["tools"].size() > kMaxTools) {
      throw_invalid_field("tool_choice", fmt::format("must allow from 1 to {} tools", kMaxTools));
    }
    std::set<const Json*> selected;
    for (const Json& reference : allowed["tools"]) selected.insert(&find_referenced_tool(input.tools, reference));
    Json tools = Json::array();
    for (const Json* tool : selected) tools.push_back(*tool);
    input.tools = std::move(tools);
    input.call_constraint = CallConstraint::optional;
    choice = allowed["mode"];
  }
  if (choice == "required") {
    if (input.tools.is_null()) throw_invalid_field("tool_choice", "requires 'tools'");
    input.call_constraint = CallConstraint::required;
  } else if (!choice.is_null() && choice != "auto" && choice != "none") {
    throw_invalid_field("tool_choice", "must be 'auto', 'none', 'required', a function, or 'allowed_tools'");
  } else if (std::ranges::any_of(input.tools,
                                 [](const Json& tool) { return tool["function"].value("strict", Json()) == true; })) {
    input.call_constraint = CallConstraint::optional;
  }
}

Json read_tools(Json tools, const TextProcessor& processor) {
  if (tools.is_null()) return nullptr;
  if (!tools.is_array() || tools.size() > kMaxTools) {
    throw_invalid_field("tools", fmt::format("must be a list of at most {} tools", kMaxTools));
  }
  std::ranges::for_each(tools, validate_tool);
  if (!processor.get_chat_template().get_source(true).contains("tools") || processor.find_tool_format() == nullptr) {
    throw_invalid_field("tools",
                        "is not supported by this model's chat template, which must list the tools and have a known "
                        "call syntax; use another model, or --chat-template");
  }
  return tools;
}

/// Templates take either the effort, or only whether to reason.
void apply_reasoning_effort(const std::string& effort, std::string_view template_source, Json& template_kwargs) {
  constexpr std::array<std::string_view, 6> kEfforts{"none", "minimal", "low", "medium", "high", "xhigh"};
  if (!std::ranges::contains(kEfforts, effort)) {
    throw_invalid_field("reasoning_effort", fmt::format("must be one of {}", fmt::join(kEfforts, ", ")));
  }
  if (!template_source.contains("reasoning_effort") && !template_source.contains("enable_thinking")) {
    throw_invalid_field("reasoning_effort", "is not supported by this model's chat template; remove it");
  }
  template_kwargs["reasoning_effort"] = effort;
  template_kwargs.emplace("enable_thinking", effort != "none");
}

}  // namespace

ChatInput read_chat_input(JsonFields& fields, const TextProcessor& processor) {
  const Json tool_choice = fields.take_value("tool_choice");
  Json tools = fields.take_value("tools");
  ChatInput input{.messages = fields.take_value("messages"),
                  .template_kwargs = fields.take_value("chat_template_kwargs"),
                  .tools = tool_choice == "none" ? Json() : read_tools(std::move(tools), processor),
                  .allows_parallel_calls = fields.take_boolean("parallel_tool_calls").value_or(true)};
  Json& variables = input.template_kwargs;
  if (variables.is_null()) variables = Json::object();
  if (!variables.is_object()) throw_invalid_field("chat_template_kwargs", "must be an object");
  if (!input.tools.is_null()) variables["tools"] = input.tools;
  apply_tool_choice(tool_choice, input);
  for (const char* key : {"add_generation_prompt", "continue_final_message"}) {
    if (const std::optional<bool> value = fields.take_boolean(key)) variables[key] = *value;
  }
  if (const std::optional<std::string> effort = fields.take_string("reasoning_effort")) {
    apply_reasoning_effort(*effort, processor.get_chat_template().get_source(!input.tools.is_null()), variables);
  }
  return input;
}

}  // namespace rankwise
