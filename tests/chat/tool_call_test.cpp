#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstdlib>
#include <random>

#include "chat/chat_template.hpp"
#include "chat/tool_call_parser.hpp"
#include "core/files.hpp"
#include "text/unicode.hpp"

namespace rankwise {
namespace {

constexpr const char* kHermes = R"(<tool_call>{"name": )";

const Json& get_tools() {
  static const Json tools = Json::parse(R"([
      {"type": "function", "function": {"name": "find", "parameters": {"properties": {
          "s": {"type": "string"}, "n": {"type": "string"}, "b": {"type": "boolean"}, "o": {"type": "object"},
          "e": {"$ref": "#/$defs/E"}, "u": {"anyOf": [{"type": "string"}, {"type": "null"}]}},
          "$defs": {"E": {"enum": ["1", "a"]}}}}},
      {"type": "function", "function": {"name": "now"}}])");
  return tools;
}

/// Returns the parser's whole output, after checking that it is the same for random chunkings of `reply`.
ToolCallParser::Parts parse_reply(const std::string& template_source, std::string_view reply, bool is_truncated = false,
                                  bool allows_parallel_calls = true) {
  const ToolFormat* const format = find_tool_format(template_source);
  REQUIRE(format != nullptr);
  std::mt19937 random(1);
  ToolCallParser::Parts first;
  for (const unsigned max_chunk_length : {1, 2, 3, 5, 8, 20, 1000}) {
    ToolCallParser parser(*format, get_tools(), allows_parallel_calls);
    ToolCallParser::Parts result;
    const auto append = [&](ToolCallParser::Parts parts) {
      result.content += parts.content;
      result.reasoning += parts.reasoning;
      append_tool_calls(result.calls, std::move(parts.calls));
    };
    for (std::string_view remaining = reply; !remaining.empty();) {
      std::size_t length = 0;
      for (auto count = 1 + random() % max_chunk_length; count > 0 && length < remaining.size(); --count) {
        length += get_first_character(remaining.substr(length)).size();
      }
      append(parser.push(remaining.substr(0, length)));
      remaining.remove_prefix(length);
    }
    append(parser.finish(is_truncated));
    if (max_chunk_length == 1) first = result;
    CHECK(result.content == first.content);
    CHECK(result.reasoning == first.reasoning);
    CHECK(std::ranges::equal(result.calls, first.calls, {}, &ToolCall::arguments, &ToolCall::arguments));
  }
  return first;
}

TEST_CASE("each format's calls are parsed wherever the stream is split") {
  const std::string json = R"({"s": "é \"}<\n", "n": "12", "b": true, "o": {"k": [1, "z", null]}})";
  const std::string text = "é \"}<\n";
  const std::string nested = R"({"k": [1, "z", null]})";
  const auto wrap_arguments = [&](std::string_view pattern, std::string_view true_text) {
    std::string result;
    for (const auto& [key, value] :
         {std::pair<std::string, std::string>{"s", text}, {"n", "12"}, {"b", std::string(true_text)}, {"o", nested}}) {
      result += fmt::format(fmt::runtime(pattern), key, value, key == "s" || key == "n");
    }
    return result;
  };
  const std::string first_object = R"({"name": "find", "arguments": )" + json + "}";
  const std::string second_object = R"({"name": "now", "arguments": {}})";
  const std::vector<std::tuple<std::string, std::string, std::string>> cases{
      {"hermes",
       "Hi\n<tool_call>\n" + first_object + "\n</tool_call>\n<tool_call>\n" + second_object + "\n</tool_call>", ""},
      {"qwen_xml",
       "Hi\n\n<tool_call>\n<function=find>\n" + wrap_arguments("<parameter={}>\n{}\n</parameter>\n", "True") +
           "</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
       ""},
      {"glm",
       "Hi\n<tool_call>find\n" + wrap_arguments("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n", "true") +
           "</tool_call>\n<tool_call>now\n</tool_call>",
       ""},
      {"minimax_m2",
       "Hi\n<minimax:tool_call>\n<invoke name=\"find\">\n" +
           wrap_arguments("<parameter name=\"{}\">{}</parameter>\n", "true") +
           "</invoke>\n<invoke name=\"now\">\n</invoke>\n</minimax:tool_call>",
       ""},
      {"deepseek_dsml",
       "Hi\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"find\">\n" +
           wrap_arguments("<｜DSML｜parameter name=\"{0}\" string=\"{2}\">{1}</｜DSML｜parameter>\n", "true") +
           "</｜DSML｜invoke>\n<｜DSML｜invoke name=\"now\">\n</｜DSML｜invoke>\n</｜DSML｜function_calls>",
       ""},
      {"deepseek_v3",
       "Hi<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>find\n```json\n" + json +
           "\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n```json\n{}\n```"
           "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
       ""},
      {"deepseek_v3.1",
       "Hi<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>find<｜tool▁sep｜>" + json +
           "<｜tool▁call▁end｜><｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
       ""},
      {"mistral", "Hi[TOOL_CALLS]find[CALL_ID]abcdefghi[ARGS]" + json + "[TOOL_CALLS]now[ARGS]{}", ""},
      {"mistral_json",
       R"(Hi[TOOL_CALLS] [{"name": "find", "arguments": )" + json + R"(, "id": "abcdefghi"}, )" + second_object + "]",
       ""},
      {"granite", "Hi<|tool_call|>[" + first_object + ", " + second_object + "]", "<|start_of_role|>"},
      {"granite", "Hi<tool_call>[" + first_object + ", " + second_object + "]", "<|tool_call|><|start_of_role|>"},
      {"llama3", R"(Hi<|python_tag|>{"name": "find", "parameters": )" + json + R"(}; {"name": "now"})", "ipython"},
      {"gemma4",
       R"(Hi<|tool_call>call:find{s:<|"|>)" + text +
           R"(<|"|>,n:<|"|>12<|"|>,b:true,o:{k:[1,<|"|>z<|"|>,None]}}<tool_call|><|tool_call>call:now{}<tool_call|>)",
       ""},
      {"harmony",
       "<|channel|>commentary<|message|>Hi<|end|><|start|>assistant<|channel|>commentary to=functions.find "
       "<|constrain|>json<|message|>" +
           json + "<|start|>assistant to=functions.now<|channel|>commentary<|message|>{}",
       ""}};

  // A template writes its format's syntax, so a reply and any other signature identify the format as it does.
  for (const auto& [name, reply, other_signature] : cases) {
    CAPTURE(name);
    const auto [content, reasoning, calls] = parse_reply(reply + other_signature, reply);
    CHECK(find_tool_format(reply + other_signature)->name == name);
    CHECK(content == "Hi");
    REQUIRE(calls.size() == 2);
    CHECK(calls[0].name == "find");
    CHECK(Json::parse(calls[0].arguments) == Json::parse(json));
    CHECK(calls[1].name == "now");
    CHECK(calls[1].arguments == "{}");
    CHECK(calls[0].id != calls[1].id);
    CHECK(parse_reply(reply + other_signature, reply, false, false).calls.size() == 1);
  }
}

/// Returns what a model writes for `call`: the part of the rendered conversation that follows the prompt.
std::string render_reply(const std::filesystem::path& directory, const std::string& source, Json call) {
  if (source.contains("['arguments'] + ")) call["arguments"] = call["arguments"].dump();
  const ChatTemplate chat_template(directory, source);
  Json tools = get_tools();
  tools.erase(1);
  Json& function = tools[0]["function"];
  function["description"] = "A tool.";
  function["parameters"]["properties"].erase("e");
  function["parameters"]["properties"].erase("u");
  for (Json& property : function["parameters"]["properties"]) property["description"] = "An argument.";
  Json variables{{"tools", tools}, {"bos_token", ""}, {"eos_token", ""}};
  Json messages = Json::array({{{"role", "user"}, {"content", "Question?"}}});
  const std::string prompt = chat_template.render(messages, variables).text;
  const Json calls = Json::array({{{"id", "abcdefghi"}, {"type", "function"}, {"function", call}}});
  messages.push_back({{"role", "assistant"}, {"content", ""}, {"tool_calls", calls}});
  variables["add_generation_prompt"] = false;
  const std::string conversation = chat_template.render(messages, variables).text;
  // A prompt may end with an opening of the reasoning, which diverges from the call inside a tag.
  const auto length = static_cast<std::size_t>(std::ranges::mismatch(conversation, prompt).in1 - conversation.begin());
  return conversation.substr(length == prompt.size() ? length : conversation.rfind("Question?"));
}

// Set RANKWISE_TEMPLATES to a directory of .jinja files to check the templates that models publish.
TEST_CASE("a call that a template renders is parsed back") {
  const char* const other_directory = std::getenv("RANKWISE_TEMPLATES");
  const std::filesystem::path directory = other_directory != nullptr ? other_directory : "tests/data/chat";
  const Json arguments = Json::parse(R"({"b": true, "n": "12", "o": {"k": [1, "z"]}, "s": "é \"}<\nx"})");
  int template_count = 0;
  for (const auto& entry : std::filesystem::directory_iterator(directory)) {
    if (entry.path().extension() != ".jinja") continue;
    const std::string source = read_text_file(entry);
    if (other_directory == nullptr && find_tool_format(source) == nullptr) continue;
    ++template_count;
    DYNAMIC_SECTION(entry.path().filename()) {
      const std::string reply = render_reply(directory, source, {{"name", "find"}, {"arguments", arguments}});
      CAPTURE(reply);
      const std::vector<ToolCall> calls = parse_reply(source, reply).calls;
      REQUIRE(calls.size() == 1);
      CHECK(calls[0].name == "find");
      CHECK(Json::parse(calls[0].arguments) == arguments);
    }
  }
  CHECK(template_count > 0);
}

TEST_CASE("text that is not a call of a listed tool is content, unchanged") {
  const auto [source, reply] = GENERATE(table<std::string, std::string>({
      {kHermes, " a <b <tool_ca \n"},
      {kHermes, "Use <tool_call> tags, and </tool_call> too."},
      {kHermes, R"(<tool_call>{"name": "other", "arguments": {"a": 1}}</tool_call> b)"},
      {kHermes, R"(<tool_call>{"name": find}</tool_call>)"},
      {kHermes, R"(a <tool_call> {"name": "fi)"},
      {"<tool_call><arg_key>", "<tool_call>other<arg_key>a</arg_key></tool_call>"},
      {"[TOOL_CALLS][ARGS]", "[TOOL_CALLS]find"},
      {R"(ipython "parameters":)", R"( {"name": "Ada", "age": {"years": 36}} is JSON)"},
      {R"(ipython "parameters":)", R"(Try {"name": "now", "parameters": {}})"},
  }));
  const ToolCallParser::Parts result = parse_reply(source, reply);
  CHECK(result.content == reply);
  CHECK(result.calls.empty());
}

TEST_CASE("a call's name may follow its arguments, which may be a string") {
  for (const std::string arguments : {R"({"s":"a"})", R"("{\"s\":\"a\"}")"}) {
    const auto calls = parse_reply(kHermes, R"(<tool_call>{"arguments": )" + arguments + R"(, "name": "find"})").calls;
    REQUIRE(calls.size() == 1);
    CHECK(calls[0].arguments == R"({"s":"a"})");
  }
}

TEST_CASE("an unquoted value gets the type that its schema allows") {
  const auto [key, text, expected] = GENERATE(table<std::string, std::string, std::string>({
      {"u", "12", R"("12")"},
      {"u", "None", "null"},
      {"b", "yes", R"("yes")"},
      {"unlisted", "[1, 2.5]", "[1,2.5]"},
      {"s", "", R"("")"},
      {"e", " 1\n", R"("1")"},
  }));
  const std::string reply = fmt::format("<tool_call>find<arg_key>{}</arg_key><arg_value>{}</arg_value>", key, text);
  CHECK(parse_reply(reply, reply).calls.at(0).arguments == fmt::format(R"({{"{}": {}}})", key, expected));
}

TEST_CASE("arguments are streamed, and stay incomplete if the reply is truncated") {
  for (const std::string reply :
       {R"(<tool_call>{"name": "find", "arguments": {"s": "ab)", "<tool_call><function=find>\n<parameter=s>\nab"}) {
    ToolCallParser parser(*find_tool_format(reply), get_tools(), true);
    CHECK(parser.push(reply).calls.at(0).arguments == R"({"s": "ab)");
    CHECK(parser.finish(true).calls.empty());
  }
}

TEST_CASE("any sequence of markers and fragments is parsed independently of chunking") {
  const std::string source =
      GENERATE(kHermes, "<tool_call><function=<parameter=", "<tool_call><arg_key>", "｜DSML｜", "[TOOL_CALLS][ARGS]",
               "<|channel|><|message|>", "<|tool_call><tool_call|>", R"(ipython "parameters":)");
  std::vector<std::string> fragments{"find", "s",  " ", "\n", "é",
                                     "\"",   "\\", "{", "}",  R"("name": "find", "arguments": )"};
  for (const auto& transition : find_tool_format(source)->transitions) fragments.push_back(transition.marker);
  std::mt19937 random(2);
  for (int round = 0; round < 100; ++round) {
    std::string reply;
    for (int i = 0; i < 30; ++i) reply += fragments[random() % fragments.size()];
    CAPTURE(reply);
    for (const ToolCall& call : parse_reply(source, reply, round % 2 == 0).calls) CHECK(call.name == "find");
  }
}

TEST_CASE("Harmony's channels are separated into reasoning and content") {
  const std::string reply = "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b ";
  const ToolCallParser::Parts result = parse_reply(reply, reply);
  CHECK(result.reasoning == "a");
  CHECK(result.content == "b ");
}

}  // namespace
}  // namespace rankwise
