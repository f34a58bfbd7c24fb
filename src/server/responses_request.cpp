#include "server/responses_request.hpp"

#include <utility>

#include "generation/request_json.hpp"

namespace rankwise::server {
namespace {

/// Returns the text of a string, or of a list of text parts, which are joined as in a chat message.
std::string read_item_text(const Json& content) {
  if (content.is_string()) return content;
  std::string text;
  for (const Json& part : content) {
    if (!content.is_array() || !part.contains("text") || !part["text"].is_string()) {
      throw_invalid_field("input",
                          "must have only text: each content must be a string, or a list of parts with 'text'");
    }
    if (&part != &content.front()) text += '\n';
    text += part["text"].get_ref<const std::string&>();
  }
  return text;
}

/// A turn's reasoning, text and calls are separate items, in that order, but one chat message.
void append_input_item(Json item, Json& messages) {
  if (!item.is_object()) throw_invalid_field("input", "must be a string, or a list of objects");
  const Json type = item.value("type", Json("message"));
  const auto take_member = [&item](const char* key) { return std::move(item[key]); };
  const bool follows_reply = !messages.empty() && messages.back()["role"] == "assistant";
  const auto start_reply = [&messages] { messages.push_back({{"role", "assistant"}, {"content", nullptr}}); };

  if (type == "function_call_output") {
    messages.push_back({{"role", "tool"},
                        {"tool_call_id", take_member("call_id")},
                        {"content", read_item_text(take_member("output"))}});
  } else if (type == "function_call") {
    if (!follows_reply) start_reply();
    const Json function{{"name", take_member("name")}, {"arguments", take_member("arguments")}};
    messages.back()["tool_calls"].push_back(
        {{"id", take_member("call_id")}, {"type", "function"}, {"function", function}});
  } else if (type == "reasoning") {
    start_reply();
    messages.back()["reasoning_content"] = read_item_text(take_member("content"));
  } else if (type == "message") {
    const Json role = take_member("role");
    if (role != "assistant" || !follows_reply || !messages.back()["content"].is_null()) {
      messages.push_back({{"role", role}});
    }
    messages.back()["content"] = read_item_text(take_member("content"));
  } else {
    throw_invalid_field("input", fmt::format("has an item of the unsupported type {:.40}", serialize_json(type)));
  }
}

Json convert_input(Json input, const Json& instructions) {
  Json messages = Json::array();
  if (!instructions.is_null()) messages.push_back({{"role", "system"}, {"content", instructions}});
  if (input.is_string()) input = Json::array({{{"role", "user"}, {"content", input}}});
  if (!input.is_array()) throw_invalid_field("input", "must be a non-empty string, or a list of objects");
  for (Json& item : input) append_input_item(std::move(item), messages);
  return messages;
}

/// In this API, a function's fields are in the tool itself.
Json convert_tools(const Json& tools) {
  Json converted = Json::array();
  for (Json function : tools) {
    if (!function.contains("type") || function["type"] != "function") {
      throw_invalid_field("tools", "must contain only tools of the type 'function'");
    }
    function.erase("type");
    converted.push_back({{"type", "function"}, {"function", std::move(function)}});
  }
  return converted;
}

/// Returns the fields of the object in the field `key`, which may be absent.
JsonFields take_nested_fields(JsonFields& fields, const std::string& key) {
  return {fields.has_value(key) ? fields.take_value(key) : Json::object(), fmt::format("'{}'", key)};
}

void reject_chat_fields(const JsonFields& fields) {
  for (const char* key : {"messages", "n", "logprobs", "prompt_logprobs", "return_token_ids"}) {
    if (fields.has_value(key)) throw_invalid_field(key, "is not supported here; use /v1/chat/completions");
  }
  for (const char* key : {"previous_response_id", "conversation"}) {
    if (fields.has_value(key)) {
      throw_invalid_field(key, "is not supported: nothing is stored, so send the whole 'input'");
    }
  }
}

}  // namespace

Json convert_responses_request(JsonFields& fields) {
  reject_chat_fields(fields);
  Json settings{{"tools", Json::array()}, {"tool_choice", "auto"}, {"parallel_tool_calls", true}};
  for (const char* key : {"tools", "tool_choice", "parallel_tool_calls", "temperature", "top_p", "metadata"}) {
    if (fields.has_value(key)) fields.set_value(key, settings[key] = fields.take_value(key));
  }
  fields.set_value("tools", convert_tools(settings["tools"]));
  settings["instructions"] = fields.take_value("instructions");
  fields.set_value("messages", convert_input(fields.take_value("input"), settings["instructions"]));
  if (const auto limit = fields.take_integer("max_output_tokens", 1, kUnlimitedTokens)) {
    fields.set_value("max_tokens", settings["max_output_tokens"] = *limit);
  }

  JsonFields reasoning = take_nested_fields(fields, "reasoning");
  if (reasoning.has_value("effort")) fields.set_value("reasoning_effort", reasoning.take_value("effort"));
  reasoning.discard_if_equal("summary", "auto");  // The reasoning itself is returned.
  reject_unsupported_fields(reasoning);
  JsonFields text = take_nested_fields(fields, "text");
  if (text.has_value("format")) {
    // In this API, the schema is in the format itself.
    Json format = settings["text"]["format"] = text.take_value("format");
    if (format.contains("schema")) format["json_schema"] = Json(format);
    fields.set_value("response_format", std::move(format));
  }
  reject_unsupported_fields(text);

  fields.discard_if_equal("include", Json::array({"reasoning.encrypted_content"}));
  fields.discard_if_equal("truncation", "disabled");
  fields.discard_if_equal("background", false);
  return settings;
}

}  // namespace rankwise::server
