#include "chat/tool_format.hpp"

#include <algorithm>
#include <ranges>

namespace rankwise {
namespace {

/// In order of detection: a format precedes any other whose signatures its templates also contain.
std::vector<ToolFormat> make_tool_formats() {
  using enum ToolFormat::State;
  // clang-format off
  std::vector<ToolFormat> formats{
      {.name = "harmony",
       .signatures = {"<|channel|>", "<|message|>"},
       .transitions = {{between_calls, "<|channel|>analysis<|message|>", reasoning},
                       {between_calls, "<|message|>", content},
                       {between_calls, "to=functions.", name},
                       {reasoning, "<|end|>", between_calls},
                       {content, "<|end|>", between_calls},
                       {name, " ", header},
                       {name, "<|channel|>", header},
                       {name, "<|constrain|>", header},
                       {name, "<|message|>", json_arguments},
                       {header, "<|message|>", json_arguments}},
       .syntax = {.trigger = "<|channel|>commentary to=functions.", .name_end = " <|constrain|>json<|message|>",
                  .has_single_call = true,
                  .reasoning_begin = "<|channel|>analysis<|message|>", .reasoning_end = "<|end|>",
                  .message_begin = "<|start|>assistant", .content_begin = "<|channel|>final<|message|>"},
       .initial_state = between_calls,
       .has_channels = true},
      {.name = "gemma4",
       .signatures = {"<|tool_call>", "<tool_call|>"},
       .transitions = {{content, "<|tool_call>call:", name},
                       {name, "{", relaxed_arguments},
                       {relaxed_arguments, "<tool_call|>", content}},
       .syntax = {.trigger = "<|tool_call>call:", .argument_style = "gemma", .call_end = "<tool_call|>",
                  .separator = "<|tool_call>call:"},
       .string_delimiter = R"(<|"|>)"},
      {.name = "qwen_xml",
       .signatures = {"<tool_call>", "<function=", "<parameter="},
       .transitions = {{content, "<tool_call>", between_calls},
                       {content, "<function=", name},
                       {between_calls, "<function=", name},
                       {name, ">", between_arguments},
                       {between_arguments, "<parameter=", key},
                       {key, ">\n", value},
                       {key, ">", value},
                       {value, "\n</parameter>", between_arguments},
                       {value, "</parameter>", between_arguments},
                       {between_arguments, "</function>", between_calls},
                       {between_calls, "</tool_call>", content}},
       .syntax = {.trigger = "<tool_call>", .call_begin = "\n<function=", .name_end = ">",
                  .argument_style = "qwen_xml", .call_end = "</function>\n</tool_call>", .separator = "\n<tool_call>"}},
      {.name = "glm",
       .signatures = {"<tool_call>", "<arg_key>"},
       .transitions = {{content, "<tool_call>", name},
                       {name, "<arg_key>", key},
                       {name, "</tool_call>", content},
                       {key, "</arg_key>", header},
                       {header, "<arg_value>", value},
                       {value, "</arg_value>", between_arguments},
                       {between_arguments, "<arg_key>", key},
                       {between_arguments, "</tool_call>", content}},
       .syntax = {.trigger = "<tool_call>", .argument_style = "glm_xml", .call_end = "</tool_call>",
                  .separator = "<tool_call>"}},
      {.name = "minimax_m2",
       .signatures = {"<minimax:tool_call>"},
       .transitions = {{content, "<minimax:tool_call>", between_calls},
                       {between_calls, R"(<invoke name=")", name},
                       {name, R"(">)", between_arguments},
                       {between_arguments, R"(<parameter name=")", key},
                       {key, R"(">)", value},
                       {value, "</parameter>", between_arguments},
                       {between_arguments, "</invoke>", between_calls},
                       {between_calls, "</minimax:tool_call>", content}},
       .syntax = {.trigger = "<minimax:tool_call>", .call_begin = "\n<invoke name=\"", .name_end = R"(">)",
                  .argument_style = "minimax_xml", .call_end = "</invoke>", .list_end = "\n</minimax:tool_call>"}},
      {.name = "deepseek_dsml",
       .signatures = {"｜DSML｜"},
       .transitions = {{content, "<｜DSML｜function_calls>", between_calls},
                       {content, "<｜DSML｜tool_calls>", between_calls},
                       {between_calls, R"(<｜DSML｜invoke name=")", name},
                       {name, R"(">)", between_arguments},
                       {between_arguments, R"(<｜DSML｜parameter name=")", key},
                       {key, R"(" string="true">)", string_value},
                       {key, R"(" string="false">)", value},
                       {string_value, "</｜DSML｜parameter>", between_arguments},
                       {value, "</｜DSML｜parameter>", between_arguments},
                       {between_arguments, "</｜DSML｜invoke>", between_calls},
                       {between_calls, "</｜DSML｜function_calls>", content},
                       {between_calls, "</｜DSML｜tool_calls>", content}},
       .syntax = {.trigger = "<｜DSML｜function_calls>", .call_begin = "\n<｜DSML｜invoke name=\"", .name_end = R"(">)",
                  .argument_style = "deepseek_xml", .call_end = "</｜DSML｜invoke>",
                  .list_end = "\n</｜DSML｜function_calls>"}},
      {.name = "deepseek_v3",
       .signatures = {"<｜tool▁sep｜>", "```json"},
       .transitions = {{content, "<｜tool▁calls▁begin｜>", between_calls},
                       {between_calls, "<｜tool▁sep｜>", name},
                       {name, "\n", json_arguments},
                       {between_calls, "<｜tool▁calls▁end｜>", content}},
       .syntax = {.trigger = "<｜tool▁calls▁begin｜>", .call_begin = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
                  .name_end = "\n```json\n", .call_end = "\n```<｜tool▁call▁end｜>", .separator = "\n",
                  .list_end = "<｜tool▁calls▁end｜>"}},
      {.name = "deepseek_v3.1",
       .signatures = {"<｜tool▁sep｜>"},
       .transitions = {{content, "<｜tool▁calls▁begin｜>", between_calls},
                       {between_calls, "<｜tool▁call▁begin｜>", name},
                       {name, "<｜tool▁sep｜>", json_arguments},
                       {between_calls, "<｜tool▁calls▁end｜>", content}},
       .syntax = {.trigger = "<｜tool▁calls▁begin｜>", .call_begin = "<｜tool▁call▁begin｜>",
                  .name_end = "<｜tool▁sep｜>", .call_end = "<｜tool▁call▁end｜>", .list_end = "<｜tool▁calls▁end｜>"}},
      {.name = "mistral",
       .signatures = {"[TOOL_CALLS]", "[ARGS]"},
       .transitions = {{content, "[TOOL_CALLS]", name},
                       {name, "[CALL_ID]", header},
                       {name, "[ARGS]", json_arguments},
                       {header, "[ARGS]", json_arguments},
                       {between_calls, "[TOOL_CALLS]", name}},
       .syntax = {.trigger = "[TOOL_CALLS]", .name_end = "[ARGS]", .separator = "[TOOL_CALLS]"}},
      {.name = "mistral_json",
       .signatures = {"[TOOL_CALLS]"},
       .transitions = {{content, "[TOOL_CALLS]", between_calls},
                       {between_calls, "{", call_object},
                       {between_calls, "]", content}},
       .syntax = {.trigger = "[TOOL_CALLS]", .list_begin_pattern = R"( ?\[)",
                  .call_begin = R"({"name": ")", .name_end = R"(", "arguments": )", .call_end = "}",
                  .separator = ", ", .list_end = "]"}},
      {.name = "granite",
       .signatures = {"<|tool_call|>", "<|start_of_role|>"},
       .transitions = {{content, "<|tool_call|>", between_calls},
                       {content, "<tool_call>", between_calls},  // Granite 3.1 writes this, despite its template.
                       {between_calls, "{", call_object},
                       {between_calls, "]", content}},
       .syntax = {.trigger = "<|tool_call|>", .list_begin_pattern = R"( ?\[)",
                  .call_begin = R"({"name": ")", .name_end = R"(", "arguments": )", .call_end = "}",
                  .separator = ", ", .list_end = "]"}},
      {.name = "hermes",
       .signatures = {"<tool_call>", "\"name"},
       .transitions = {{content, "<tool_call>", between_calls},
                       {between_calls, "{", call_object},
                       {between_calls, "</tool_call>", content}},
       .syntax = {.trigger = "<tool_call>", .call_begin = "\n{\"name\": \"", .name_end = R"(", "arguments": )",
                  .call_end = "}\n</tool_call>", .separator = "\n<tool_call>"}},
      {.name = "llama3",
       .signatures = {"ipython", R"("parameters":)"},
       .transitions = {{start, "{", call_object},
                       {start, "<|python_tag|>", between_calls},
                       {content, "<|python_tag|>", between_calls},
                       {between_calls, "{", call_object}},
       .syntax = {.trigger = "<|python_tag|>", .call_begin = R"({"name": ")", .name_end = R"(", "parameters": )",
                  .call_end = "}", .has_single_call = true},
       .initial_state = start},
  };
  // clang-format on

  // DeepSeek V4 differs from V3.2 only in the name of the enclosing tag.
  const auto dsml = std::ranges::find(formats, "deepseek_dsml", &ToolFormat::name);
  ToolFormat v4 = *dsml;
  dsml->signatures.emplace_back("function_calls");
  v4.syntax.trigger = "<｜DSML｜tool_calls>";
  v4.syntax.list_end = "\n</｜DSML｜tool_calls>";
  formats.insert(dsml + 1, v4);
  return formats;
}

void mark_special_tokens_in(std::string& marker, const Tokenizer& tokenizer) {
  for (const SpecialTokenSpan& special : find_special_tokens(marker, tokenizer) | std::views::reverse) {
    marker.insert(special.begin, 1, kSpecialTokenPrefix);
  }
}

}  // namespace

std::vector<SpecialTokenSpan> find_special_tokens(std::string_view text, const Tokenizer& tokenizer) {
  std::vector<SpecialTokenSpan> spans;
  for (const Token token : tokenizer.encode(text, false)) {
    const DecodedToken decoded = TextStream(&tokenizer).decode_token(token);
    if (!decoded.is_special) continue;
    const std::size_t begin = text.find(decoded.bytes, spans.empty() ? 0 : spans.back().end);
    // The unknown token, for a character that the vocabulary lacks, is not in the text.
    if (begin != std::string_view::npos) spans.push_back({token, begin, begin + decoded.bytes.size()});
  }
  return spans;
}

ToolFormat ToolFormat::mark_special_tokens(const Tokenizer& tokenizer, bool only_in_content) const {
  ToolFormat format = *this;
  for (Transition& transition : format.transitions) {
    const bool is_in_content = transition.from == State::content || transition.from == State::start;
    if (is_in_content || !only_in_content) mark_special_tokens_in(transition.marker, tokenizer);
  }
  if (!only_in_content) mark_special_tokens_in(format.string_delimiter, tokenizer);
  return format;
}

bool ToolFormat::contains_text(std::string_view text) const {
  const auto has_text = [&](std::string_view markup) { return markup.contains(text); };
  const std::initializer_list<std::string_view> other_markup{string_delimiter, syntax.call_begin, syntax.call_end,
                                                             syntax.message_begin};
  return std::ranges::any_of(transitions, has_text, &Transition::marker) || std::ranges::any_of(other_markup, has_text);
}

const std::vector<ToolFormat>& get_tool_formats() {
  static const std::vector<ToolFormat> formats = make_tool_formats();
  return formats;
}

const ToolFormat* find_tool_format(std::string_view template_source) {
  const std::vector<ToolFormat>& formats = get_tool_formats();
  const auto format = std::ranges::find_if(formats, [&](const ToolFormat& candidate) {
    return std::ranges::all_of(candidate.signatures, [&](auto text) { return template_source.contains(text); });
  });
  return format == formats.end() ? nullptr : &*format;
}

}  // namespace rankwise
