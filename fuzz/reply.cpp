#include <algorithm>
#include <ranges>
#include <stdexcept>

#include "chat/reasoning.hpp"
#include "chat/tool_call_parser.hpp"
#include "fuzz/harness.hpp"
#include "text/unicode.hpp"

namespace rankwise {
namespace {

constexpr std::string_view kTools = R"([{"type": "function", "function": {"name": "f", "parameters": {
  "properties": {"s": {"type": "string"}, "n": {"type": ["integer", "null"]}, "e": {"enum": ["a", 1]}, "o": {}}}}}])";

/// Returns the reasoning, the content, and each call's name and arguments.
std::vector<std::string> parse_reply(const ToolFormat& format, const std::vector<std::string_view>& chunks) {
  static const Json tools = parse_json(kTools);
  ReasoningSplitter splitter("");
  ToolCallParser parser(format, tools, /*allows_parallel_calls=*/true);
  std::vector<std::string> fields(2);
  std::vector<ToolCall> calls;
  const auto add_calls = [&](ToolCallParser::Parts parts) {
    fields[0] += parts.reasoning;
    fields[1] += parts.content;
    append_tool_calls(calls, std::move(parts.calls));
  };
  const auto add_answer = [&](const ReasoningSplitter::Parts& parts) {
    fields[0] += parts.reasoning;
    add_calls(parser.push(parts.answer));
  };
  for (const std::string_view chunk : chunks) add_answer(splitter.push(chunk));
  add_answer(splitter.finish());
  add_calls(parser.finish(/*is_truncated=*/false));
  for (const ToolCall& call : calls) fields.insert(fields.end(), {call.name, call.arguments});
  return fields;
}

}  // namespace

/// Parses a model's reply in every tool format, at once and character by character.
void fuzz_reply(std::string_view bytes) {
  const std::string_view text = bytes.substr(0, get_valid_utf8_length(bytes));
  std::vector<std::string_view> characters;
  for (std::string_view rest = text; !rest.empty(); rest.remove_prefix(characters.back().size())) {
    characters.push_back(get_first_character(rest));
  }
  for (const ToolFormat& format : get_tool_formats()) {
    const std::vector<std::string> fields = parse_reply(format, {text});
    if (fields != parse_reply(format, characters)) throw std::logic_error("the result depends on the chunks");
    if (std::ranges::any_of(fields, [](const auto& field) { return get_valid_utf8_length(field) < field.size(); })) {
      throw std::logic_error("the result is not UTF-8");
    }
  }
}

}  // namespace rankwise
