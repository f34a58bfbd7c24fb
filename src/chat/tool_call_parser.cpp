#include "chat/tool_call_parser.hpp"

#include <algorithm>
#include <random>
#include <utility>

#include "text/unicode.hpp"

namespace rankwise {
namespace {

/// Mistral's templates accept only ids of nine letters and digits.
std::string make_call_id() {
  constexpr std::string_view kAlphabet = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789";
  std::random_device random;
  std::string id(9, ' ');
  std::ranges::generate(id, [&] { return kAlphabet[random() % kAlphabet.size()]; });
  return id;
}

std::string remove_special_prefixes(std::string_view text) {
  std::string result(text);
  std::erase(result, kSpecialTokenPrefix);
  return result;
}

/// Returns null unless `text` is a JSON object with a "name" string.
Json parse_call_object(std::string_view text) try {
  Json object = parse_json(remove_special_prefixes(text));
  return object.contains("name") && object["name"].is_string() ? object : Json();
} catch (const Error&) {
  return {};
}

bool is_arguments_key(std::string_view key) { return key == "arguments" || key == "parameters"; }

}  // namespace

void append_tool_calls(std::vector<ToolCall>& calls, std::vector<ToolCall> next) {
  for (ToolCall& call : next) {
    if (!calls.empty() && calls.back().index == call.index) {
      calls.back().arguments += call.arguments;
    } else {
      calls.push_back(std::move(call));
    }
  }
}

Json serialize_tool_call(const ToolCall& call) {
  if (call.id.empty()) return {{"function", {{"arguments", call.arguments}}}};
  return {{"id", call.id}, {"type", "function"}, {"function", {{"name", call.name}, {"arguments", call.arguments}}}};
}

void ToolCallParser::JsonScanner::push(char byte) {
  if (std::exchange(is_escaped, false)) return;
  if (byte == '"') is_in_string = !is_in_string;
  is_escaped = is_in_string && byte == '\\';
  if (!is_in_string) depth += int{byte == '{'} - int{byte == '}'};
}

ToolCallParser::ToolCallParser(const ToolFormat& format, const Json& tools, bool allows_parallel_calls,
                               bool continues_content)
    : format_(format),
      tools_(tools),
      allows_parallel_calls_(allows_parallel_calls),
      state_(continues_content ? State::content : format.initial_state) {}

ToolCallParser::Parts ToolCallParser::push(std::string_view text) {
  buffer_ += text;
  parse_buffer(false);
  return std::exchange(output_, {});
}

ToolCallParser::Parts ToolCallParser::finish(bool is_truncated) {
  parse_buffer(true);
  if (function_ == nullptr) {
    const bool is_unfinished_call = state_ == State::name || state_ == State::call_object;
    if (!format_.has_channels && (is_unfinished_call || !follows_call_)) abandon_call();
  } else if (!is_truncated) {
    change_state(State::content);
  }
  if (call_count_ == 0) output_.content += std::exchange(pending_whitespace_, {});
  return std::exchange(output_, {});
}

void ToolCallParser::parse_buffer(bool is_final) {
  std::string_view input = buffer_;
  while (!input.empty() && !is_done()) {
    const auto transition = std::ranges::find_if(format_.transitions, [&](const ToolFormat::Transition& each) {
      return each.from == state_ && (input.starts_with(each.marker) || (!is_final && each.marker.starts_with(input)));
    });
    const bool is_marker = transition != format_.transitions.end();
    if (is_marker && input.size() < transition->marker.size()) break;

    std::string_view text = input.front() == kSpecialTokenPrefix ? input.substr(0, 1) : get_first_character(input);
    if (is_marker) text = transition->marker;
    input.remove_prefix(text.size());
    const bool is_output = !is_marker && (is_in_content() || state_ == State::reasoning);
    if (!is_output && function_ == nullptr) markup_ += text;
    if (is_marker) {
      change_state(transition->to);
    } else {
      consume_character(text);
    }
  }
  buffer_ = is_done() ? std::string() : std::string(input);
}

void ToolCallParser::consume_character(std::string_view character) {
  switch (state_) {
    case State::start:
      if (!trim_whitespace(character).empty()) state_ = State::content;
      [[fallthrough]];
    case State::content: return consume_content(character);
    case State::reasoning: output_.reasoning += remove_special_prefixes(character); return;
    case State::call_object: return consume_call_object(character);
    case State::json_arguments: return consume_json_arguments(character);
    case State::value:
    case State::string_value:
      if (is_in_string_value()) return append_arguments(escape_json_string(character));
      [[fallthrough]];
    case State::name:
    case State::relaxed_arguments:
    case State::key: field_ += character; return;
    case State::between_calls:
    case State::header:
    case State::between_arguments: return;
  }
}

void ToolCallParser::consume_content(std::string_view text) {
  pending_whitespace_ += remove_special_prefixes(text);
  if (!trim_whitespace(text).empty()) output_.content += std::exchange(pending_whitespace_, {});
}

void ToolCallParser::consume_json_arguments(std::string_view character) {
  if (scanner_.depth == 0 && character != "{") return;
  scanner_.push(character.front());
  append_arguments(character);
  if (scanner_.depth == 0) change_state(State::between_calls);
}

/// If the name precedes the arguments, as it does in every template, they are streamed. Otherwise the object is parsed
/// once it is complete.
void ToolCallParser::consume_call_object(std::string_view character) {
  scanner_.push(character.front());
  if (scanner_.depth == 2 && !std::exchange(has_nested_object_, true)) {
    const Json head = parse_call_object("{" + field_ + "null}");
    streams_arguments_ = !head.is_null() && is_arguments_key(std::prev(head.end()).key()) && begin_call(head["name"]);
  }
  if (streams_arguments_) append_arguments(character);
  streams_arguments_ = streams_arguments_ && scanner_.depth > 1;
  if (function_ == nullptr) field_ += character;
  if (scanner_.depth > 0) return;

  if (function_ == nullptr) {
    const Json object = parse_call_object("{" + field_);
    if (object.is_null() || !begin_call(object["name"])) return abandon_call();
    const Json arguments = object.value("arguments", object.value("parameters", Json::object()));
    append_arguments(arguments.is_string() ? arguments.get<std::string>() : arguments.dump());
  }
  change_state(State::between_calls);
}

void ToolCallParser::change_state(State next) {
  const std::string field = std::exchange(field_, {});
  if (state_ == State::name && !begin_call(std::string(trim_whitespace(field)))) return abandon_call();
  if (state_ == State::relaxed_arguments) append_arguments(convert_relaxed_json("{" + field, format_.string_delimiter));
  if (state_ == State::key) begin_argument(std::string(trim_whitespace(field)));
  if (is_in_string_value()) {
    append_arguments("\"");
  } else if (state_ == State::value) {
    append_arguments(convert_argument_value(field, value_schema_));
  }

  state_ = next;
  scanner_ = {.depth = int{next == State::call_object}};
  has_nested_object_ = false;
  if (is_in_string_value()) append_arguments("\"");
  if (function_ != nullptr && (next == State::content || next == State::between_calls)) end_call();
  if (next != State::content && next != State::reasoning) return;
  if (!std::exchange(follows_call_, false) && !format_.has_channels) abandon_call();
  markup_.clear();
}

bool ToolCallParser::is_in_string_value() const {
  return state_ == State::string_value || (state_ == State::value && value_schema_.is_free_text());
}

bool ToolCallParser::begin_call(const std::string& name) {
  const auto tool = std::ranges::find_if(tools_, [&](const Json& each) { return each["function"]["name"] == name; });
  if (tool == tools_.end()) return false;
  function_ = &(*tool)["function"];
  output_.calls.push_back({.index = call_count_++, .id = make_call_id(), .name = name});
  markup_.clear();
  follows_call_ = true;
  has_arguments_ = false;
  return true;
}

void ToolCallParser::begin_argument(const std::string& key) {
  append_arguments(fmt::format(R"({}"{}": )", has_arguments_ ? ", " : "{", escape_json_string(key)));
  needs_closing_brace_ = true;
  value_schema_ = read_argument_schema(*function_, key);
}

void ToolCallParser::append_arguments(std::string_view text) {
  if (output_.calls.empty()) output_.calls.push_back({.index = call_count_ - 1});
  output_.calls.back().arguments += remove_special_prefixes(text);
  has_arguments_ = true;
}

void ToolCallParser::end_call() {
  if (!has_arguments_) append_arguments("{}");
  if (std::exchange(needs_closing_brace_, false)) append_arguments("}");
  function_ = nullptr;
}

void ToolCallParser::abandon_call() {
  consume_content(std::exchange(markup_, {}));
  field_.clear();
  follows_call_ = false;
  state_ = State::content;
}

}  // namespace rankwise
