#include "generation/structural_tag.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>
#include <vector>

#include "chat/reasoning.hpp"
#include "chat/tool_arguments.hpp"
#include "generation/output_parser.hpp"

namespace rankwise {
namespace {

/// Bounds each run of whitespace in JSON, so that a model cannot pad its output forever. Around an unquoted argument,
/// whitespace may become part of the value.
constexpr int kMaxJsonWhitespace = 32;
constexpr int kMaxUnquotedWhitespace = 1;

constexpr double kMaxCounterStates = 8192;

using Elements = std::vector<Json>;

Json match_sequence(Elements elements) { return {{"type", "sequence"}, {"elements", std::move(elements)}}; }
Json match_any_of(Elements elements) { return {{"type", "or"}, {"elements", std::move(elements)}}; }
Json match_optional(Json content) { return {{"type", "optional"}, {"content", std::move(content)}}; }
Json match_repeated(Json content) { return {{"type", "star"}, {"content", std::move(content)}}; }
Json match_text(std::string_view text) { return {{"type", "const_string"}, {"value", text}}; }

/// xgrammar accepts a line break in a pattern only as an escape sequence.
Json match_regex(std::string_view pattern) {
  std::string escaped;
  for (const char character : pattern) {
    if (character == '\n' || character == '\r') {
      escaped += character == '\n' ? "\\n" : "\\r";
    } else {
      escaped += character;
    }
  }
  return {{"type", "regex"}, {"pattern", escaped}};
}

Json match_text_until(std::string_view end) {
  return {{"type", "tag"}, {"begin", ""}, {"content", {{"type", "any_text"}}}, {"end", end}};
}

Json match_schema(const Json& schema, std::string_view style = "json") {
  require(schema.is_object() || schema.is_boolean(), "a schema must be a JSON object, not a {}", schema.type_name());
  validate_json_schema(schema);
  return {{"type", "json_schema"},
          {"json_schema", schema},
          {"style", style},
          {"max_whitespace_cnt", style == "json" ? kMaxJsonWhitespace : kMaxUnquotedWhitespace}};
}

const std::string& get_definition_text(const Json& definition) {
  require(definition.is_string(), "expected a string, got a JSON {}", definition.type_name());
  return definition.get_ref<const std::string&>();
}

Json match_output_format(const OutputFormat& format) {
  const Json& definition = format.definition;
  switch (format.kind) {
    case OutputFormat::Kind::json_schema:
      return match_schema(definition.is_string() ? parse_json(get_definition_text(definition)) : definition);
    case OutputFormat::Kind::regex: return match_regex(get_definition_text(definition));
    case OutputFormat::Kind::grammar: return {{"type", "grammar"}, {"grammar", get_definition_text(definition)}};
    case OutputFormat::Kind::choice: break;
  }
  require(definition.is_array() && !definition.empty(), "a choice must be a non-empty list of strings");
  Elements choices;
  for (const Json& choice : definition) choices.push_back(match_text(get_definition_text(choice)));
  return match_any_of(std::move(choices));
}

/// Returns the number of states that count properties or remainders. A short schema can ask for millions, and xgrammar
/// builds them before its automaton can be measured.
double count_counter_states(const Json& value) {
  if (!value.is_structured()) return 0;
  const auto get_number = [&](const char* key) {
    return value.contains(key) && value[key].is_number() ? std::abs(value[key].get<double>()) : 0;
  };
  const auto property_count = static_cast<double>(value.contains("properties") ? value["properties"].size() : 0);
  double count =
      get_number("multipleOf") +
      property_count * std::min(property_count, std::max(get_number("minProperties"), get_number("maxProperties")));
  for (const Json& element : value) count += count_counter_states(element);
  return count;
}

class TagBuilder {
 public:
  TagBuilder(const GenerationRequest& request, const TextProcessor& processor, bool enforces_all_tools)
      : request_(request),
        processor_(processor),
        format_(request.is_chat ? processor.find_tool_format() : nullptr),
        enforces_all_tools_(enforces_all_tools) {}

  Json match_reply() const {
    Elements alternatives;
    if (request_.call_constraint != CallConstraint::required) alternatives.push_back(match_content());
    if (!request_.tools.is_null()) {
      const Json trigger = match_markup(format_->syntax.trigger);
      alternatives.push_back(
          match_sequence({is_trigger_optional() ? match_optional(trigger) : trigger, match_calls()}));
    }
    return match_sequence({match_reasoning(), match_any_of(std::move(alternatives))});
  }

 private:
  bool has_channels() const { return format_ != nullptr && format_->has_channels && !request_.continues_message; }
  bool is_trigger_optional() const { return format_->initial_state == ToolFormat::State::start; }

  /// Matches `text`, in which a special token cannot be spelled with ordinary tokens.
  Json match_markup(std::string_view text) const {
    Elements elements;
    std::size_t offset = 0;
    for (const SpecialTokenSpan& special : find_special_tokens(text, processor_.get_tokenizer())) {
      elements.push_back(match_text(text.substr(offset, special.begin - offset)));
      elements.push_back({{"type", "token"}, {"token", special.token}});
      offset = special.end;
    }
    elements.push_back(match_text(text.substr(offset)));
    return match_sequence(std::move(elements));
  }

  Json match_reasoning() const {
    if (!request_.is_chat) return match_text("");
    if (has_channels()) {
      const ToolFormat::Syntax& syntax = format_->syntax;
      return match_optional(
          match_sequence({match_markup(syntax.reasoning_begin), match_text_until(syntax.reasoning_end),
                          match_markup(syntax.message_begin)}));
    }
    const auto match_rest = [&](std::string_view closing_tag) {
      return match_sequence({match_text_until(closing_tag), match_regex("[ \n]{0,4}")});
    };
    const std::string suffix = decode_prompt_suffix(processor_.find_tokenizer(), request_.prompts.front().tokens);
    const ReasoningSplitter splitter(suffix);
    if (!splitter.is_outside_reasoning()) return match_rest(splitter.get_closing_tag());
    const auto& source = processor_.get_chat_template().get_source(!request_.tools.is_null());
    for (const auto& [opening, closing] : kReasoningTags) {
      const bool may_reason = (source.contains(opening) || source.contains(closing)) &&
                              !trim_whitespace(suffix).ends_with(closing) && !request_.continues_message;
      if (may_reason) return match_optional(match_sequence({match_markup(opening), match_rest(closing)}));
    }
    return match_text("");
  }

  Json match_content() const {
    const Json header = match_markup(has_channels() ? format_->syntax.content_begin : "");
    return match_sequence(
        {header, request_.output_format ? match_output_format(*request_.output_format) : match_prose()});
  }

  /// Matches any text, which calls may follow. A marker that is no synonym of the trigger could start an unconstrained
  /// call, so the text has none.
  Json match_prose() const {
    std::map<std::string, ToolFormat::State> markers;
    for (ToolFormat::Transition transition : format_->transitions) {
      std::erase(transition.marker, kSpecialTokenPrefix);
      if (transition.from == ToolFormat::State::content) markers.emplace(transition.marker, transition.to);
    }
    const auto trigger = markers.try_emplace(std::string(format_->syntax.trigger), ToolFormat::State::name).first;
    Json rules = Json::array();
    Json excludes = Json::array();
    for (const auto& [marker, state] : markers) {
      if (state == trigger->second) {
        rules.push_back(Json::array({marker, match_calls()}));
      } else {
        excludes.push_back(marker);
      }
    }
    const Json prose{{"type", "dispatch"}, {"rules", rules}, {"loop", false}, {"excludes", excludes}};
    return is_trigger_optional() ? match_sequence({match_regex("[^{< \t\r\n]"), prose}) : prose;
  }

  /// Matches what follows the trigger.
  Json match_calls() const {
    const ToolFormat::Syntax& syntax = format_->syntax;
    Elements functions;
    for (const Json& tool : request_.tools) functions.push_back(match_function(tool["function"]));
    const Json call = match_sequence(
        {match_markup(syntax.call_begin), match_any_of(std::move(functions)), match_markup(syntax.call_end)});
    Elements elements;
    if (!syntax.list_begin_pattern.empty()) elements.push_back(match_regex(syntax.list_begin_pattern));
    elements.push_back(call);
    if (request_.allows_parallel_calls && !syntax.has_single_call) {
      elements.push_back(match_repeated(match_sequence({match_markup(syntax.separator), call})));
    }
    elements.push_back(match_markup(syntax.list_end));
    return match_sequence(std::move(elements));
  }

  Json match_function(const Json& function) const {
    const auto& name = function["name"].get_ref<const std::string&>();
    require(!name.empty() && name.find_first_of(" \t\r\n\"\\<>[{") == std::string::npos,
            "the function name {:.64?} is empty, or has whitespace, a quote or a bracket", name);
    Json schema{{"type", "object"}};
    if (enforces_all_tools_ || function.value("strict", Json()) == true) {
      const Json parameters = function.value("parameters", Json());
      schema.update(parameters.empty() ? Json{{"properties", Json::object()}} : parameters);
      require(schema["type"] == "object", "the parameters of {:.64?} must have the type \"object\"", name);
    }
    const ToolFormat::Syntax& syntax = format_->syntax;
    return match_sequence(
        {match_text(name), match_markup(syntax.name_end), match_schema(schema, syntax.argument_style)});
  }

  const GenerationRequest& request_;
  const TextProcessor& processor_;
  const ToolFormat* format_;
  bool enforces_all_tools_;
};

}  // namespace

Json make_structural_tag(const GenerationRequest& request, const TextProcessor& processor, bool enforces_all_tools) {
  Json format = TagBuilder(request, processor, enforces_all_tools).match_reply();
  const double state_count = count_counter_states(format);
  require(state_count <= kMaxCounterStates,
          "its minProperties, maxProperties and multipleOf take {} states, and the limit is {}; remove some",
          state_count, kMaxCounterStates);
  return {{"type", "structural_tag"}, {"format", std::move(format)}};
}

}  // namespace rankwise
