#include "chat/chat_template.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>

#include "chat/jinja/evaluator.hpp"
#include "chat/jinja/parser.hpp"
#include "core/error.hpp"
#include "core/files.hpp"
#include "text/added_tokens.hpp"
#include "text/tokenizer_config.hpp"

namespace rankwise {
namespace {

namespace fs = std::filesystem;
using jinja::Origin;
using jinja::Value;

/// Templates construct special tokens from roles, so only these roles are accepted.
constexpr std::array<std::string_view, 7> kRoles{"system", "developer", "user",   "assistant",
                                                 "tool",   "function",  "ipython"};

/// Appended to a message that is to be continued, to find its end in the rendered text.
constexpr std::string_view kContinuationSentinel = "RANKWISE_END_OF_FINAL_MESSAGE ";

/// Returns the template sources by name. An unnamed template is "default".
std::map<std::string, std::string> read_sources(const fs::path& directory, const Json& config) {
  std::map<std::string, std::string> sources;
  const Json entry = config.value("chat_template", Json());
  if (entry.is_string()) sources["default"] = entry;
  for (const Json& named : entry.is_array() ? entry : Json::array()) sources[named.at("name")] = named.at("template");
  for (const auto& [name, file] : {std::pair{"default", "chat_template.jinja"},
                                   std::pair{"tool_use", "additional_chat_templates/tool_use.jinja"}}) {
    if (fs::exists(directory / file)) sources[name] = read_text_file(directory / file);
  }
  // A multimodal model may have its template only in its processor's file.
  if (const fs::path file = directory / "chat_template.json"; sources.empty() && fs::exists(file)) {
    const Json source = read_json(file).value("chat_template", Json());
    require(source.is_string(), R"({} must have a string "chat_template")", file.string());
    sources["default"] = source;
  }
  require(sources.contains("default"),
          "{} has no chat template, so it is probably a base model; use its instruction-tuned version, or put a "
          "chat_template.jinja in the directory",
          directory.string());
  return sources;
}

/// A template that supports the developer role compares against its name. Others drop such a message, or print a role
/// that the model was not trained on.
bool supports_developer_role(std::string_view source) {
  return source.contains("'developer'") || source.contains("\"developer\"");
}

Value to_value(const Json& json, Origin origin) {
  if (json.is_null()) return jinja::None{};
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_unsigned()) return to_index(json);
  if (json.is_number_integer()) return json.get<Index>();
  if (json.is_number()) return json.get<double>();
  if (json.is_string()) return jinja::to_text(json.get_ref<const std::string&>(), origin);
  jinja::Values keys;
  jinja::Values values;
  for (const auto& [key, value] : json.items()) {
    if (json.is_object()) keys.emplace_back(jinja::to_text(key, origin));
    values.push_back(to_value(value, origin));
  }
  return json.is_object() ? Value(std::move(keys), std::move(values)) : Value(std::move(values));
}

std::string join_text_parts(const Json& parts) {
  std::vector<std::string_view> texts;
  for (const Json& part : parts) {
    require(part.contains("text") && part["text"].is_string() && part.value("type", Json()) == "text",
            R"(only text is supported: each part of its content should be {{"type": "text", "text": "..."}})");
    texts.emplace_back(part["text"].get_ref<const std::string&>());
  }
  return fmt::format("{}", fmt::join(texts, "\n"));
}

Value to_message(Json message, bool keeps_developer_role, bool is_continued) {
  require(message.contains("role") && message["role"].is_string(), "it should be an object with a role");
  const std::string role = message["role"];
  require(std::ranges::count(kRoles, role) == 1, "the role {:.40?} is none of {}", role, fmt::join(kRoles, ", "));
  if (role == "developer" && !keeps_developer_role) message["role"] = "system";
  Json& content = message["content"];
  if (content.is_array()) content = join_text_parts(content);
  require(content.is_string() || (content.is_null() && message.contains("tool_calls")),
          "its content should be a string or a list of text parts");
  if (is_continued) {
    require(content.is_string(), "continue_final_message requires it to have content");
    content.get_ref<std::string&>() += kContinuationSentinel;
  }
  // An assistant's message is quoted too, since a model may repeat what a user wrote.
  const Origin origin = role == "system" || role == "developer" ? Origin::trusted : Origin::quoted;
  jinja::Values keys;
  jinja::Values values;
  for (const auto& [key, value] : message.items()) {
    const Origin field_origin = key == "role" ? Origin::trusted : origin;
    keys.emplace_back(jinja::to_text(key, field_origin));
    values.push_back(to_value(value, field_origin));
  }
  return {std::move(keys), std::move(values)};
}

Value to_messages(const Json& messages, bool keeps_developer_role, bool continues_message) {
  require(messages.is_array() && !messages.empty(), "messages should be a list of at least one message");
  jinja::Values values;
  for (const Json& message : messages) {
    try {
      values.push_back(to_message(message, keeps_developer_role, continues_message && &message == &messages.back()));
    } catch (const Error& error) {
      fail("messages[{}]: {}", values.size(), error.what());
    }
  }
  return values;
}

/// If the template has trimmed the sentinel's trailing space, the message's trailing whitespace is removed too.
void truncate_at_sentinel(QuotingText& text) {
  const std::size_t offset = text.text.rfind(trim_right(kContinuationSentinel));
  require(offset != std::string::npos, "continue_final_message is set, but the template omits the final message");
  const std::string_view rendered = text.text;
  const bool keeps_whitespace = rendered.substr(offset).starts_with(kContinuationSentinel);
  text.text.resize(keeps_whitespace ? offset : trim_right(rendered.substr(0, offset)).size());
  text.quoted.resize(text.text.size());
}

}  // namespace

struct ChatTemplate::Impl {
  jinja::Node default_template;
  std::string default_source;
  std::string tool_use_source;  ///< Parsed on use, so that a syntax error in it does not break chat without tools.
  std::map<std::string, std::string> special_tokens;
};

ChatTemplate::ChatTemplate(const fs::path& directory, const std::optional<std::string>& source) try {
  const TokenizerConfig config(directory);
  std::map<std::string, std::string> sources =
      source ? std::map<std::string, std::string>{{"default", *source}} : read_sources(directory, config.get_json());
  impl_ = std::make_shared<Impl>(
      Impl{jinja::parse(sources["default"]), sources["default"], sources["tool_use"], config.get_special_tokens()});
} catch (const Json::exception& error) {
  fail("the chat_template list in {} is malformed: {}", (directory / "tokenizer_config.json").string(), error.what());
}

const std::string& ChatTemplate::get_source(bool has_tools) const {
  return has_tools && !impl_->tool_use_source.empty() ? impl_->tool_use_source : impl_->default_source;
}

QuotingText ChatTemplate::render(const Json& messages, const Json& template_kwargs) const {
  require(template_kwargs.is_null() || template_kwargs.is_object(), "chat_template_kwargs should be an object");
  for (const char* name : {"messages", "chat_template"}) {
    require(!template_kwargs.contains(name), "chat_template_kwargs cannot set {}", name);
  }
  const jinja::Budget budget;
  jinja::Variables variables{{"tools", jinja::None{}}, {"documents", jinja::None{}}};
  for (const auto& [name, token_text] : impl_->special_tokens) variables[name] = jinja::to_text(token_text);
  for (const auto& [name, value] : template_kwargs.items()) variables[name] = to_value(value, Origin::quoted);
  const bool continues_message = variables["continue_final_message"].is_true();
  const Value& adds_prompt = variables.try_emplace("add_generation_prompt", !continues_message).first->second;
  require(!continues_message || !adds_prompt.is_true(),
          "continue_final_message and add_generation_prompt cannot both be true");

  const std::string& source = get_source(!variables["tools"].is<jinja::None>());
  variables["messages"] = to_messages(messages, supports_developer_role(source), continues_message);
  QuotingText text =
      jinja::to_quoting_text(&source == &impl_->default_source ? jinja::render(impl_->default_template, variables)
                                                               : jinja::render(jinja::parse(source), variables));
  if (continues_message) truncate_at_sentinel(text);
  return text;
}

std::vector<Token> ChatTemplate::encode(const Tokenizer& tokenizer, const Json& messages, const Json& template_kwargs,
                                        Index max_token_count) const {
  return tokenizer.encode(render(messages, template_kwargs), max_token_count);
}

}  // namespace rankwise
