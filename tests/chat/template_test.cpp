#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <fstream>
#include <future>
#include <map>
#include <random>

#include "chat/chat_template.hpp"
#include "chat/reasoning.hpp"
#include "core/files.hpp"
#include "core/temporary_directory.hpp"

namespace rankwise {
namespace {

using Catch::Matchers::ContainsSubstring;
using Tokens = std::vector<Token>;
using Files = std::map<std::string, std::string>;

std::filesystem::path get_data_directory() { return "tests/data/chat"; }

struct ModelDirectory : TemporaryDirectory {
  explicit ModelDirectory(const Files& files) {
    for (const auto& [name, contents] : files) std::ofstream(get_path() / name) << contents;
  }
};

Json make_messages(const Json& content, const std::string& role = "user") {
  return Json::array({{{"role", role}, {"content", content}}});
}

ChatTemplate load_template(const Files& files) { return ChatTemplate(ModelDirectory(files).get_path()); }
ChatTemplate compile(const std::string& source) { return load_template({{"chat_template.jinja", source}}); }

std::string render(const std::string& source, const Json& variables = {}) {
  return compile(source).render(make_messages("Hi"), variables).text;
}

std::string repeat_text(const std::string& text, int repeat_count) {
  std::string result;
  while (repeat_count-- > 0) result += text;
  return result;
}

TEST_CASE("templates see JSON keys in input order") {
  const std::string messages = R"([{"role": "user", "name": "n", "content": "c"}])";
  const std::string tools = R"([{"type": "function", "function": {"name": "f", "description": "d"}}])";
  const ChatTemplate chat = compile("{{ messages | tojson }}{{ tools | tojson }}");
  CHECK(chat.render(parse_json(messages), {{"tools", parse_json(tools)}}).text == messages + tools);
}

TEST_CASE("a developer message is a system message unless the template names that role") {
  const Json messages = make_messages("Be brief", "developer");
  CHECK(compile("{% if messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}").render(messages).text ==
        "Be brief");
  CHECK(compile("{{ messages[0].role }}").render(messages).text == "system");
  CHECK(compile("{{ messages[0].role == 'developer' }}").render(messages).text == "True");
}

struct TemplateFixture {
  explicit TemplateFixture(const std::string& name)
      : reference(read_json(get_data_directory() / "styles.json")[name]),
        tokenizer(ModelDirectory(Files{{"tokenizer.json", make_tokenizer_json()}}).get_path()),
        chat(load_template({{"chat_template.jinja", read_file(get_data_directory() / (name + ".jinja"))},
                            {"tokenizer_config.json", R"({"bos_token": {"content": "<s>"}, "eos_token": "</s>"})"}})) {
    for (const Json& token : reference["added_tokens"]) {
      if (token["special"]) special[token["id"]] = token["content"];
    }
  }

  std::string make_tokenizer_json() const {
    Json file = read_json(get_data_directory() / "../tokenizers" / reference["tokenizer"].get<std::string>() /
                          "tokenizer.json");
    file["added_tokens"] = reference["added_tokens"];
    return file.dump();
  }

  Tokens filter_special_tokens(Tokens tokens) const {
    std::erase_if(tokens, [&](Token token) { return !special.contains(token); });
    return tokens;
  }

  Json reference;
  Tokenizer tokenizer;
  ChatTemplate chat;
  std::map<Token, std::string> special;
};

TEST_CASE("prompts equal transformers', as text and as ids, and are rejected where it rejects them") {
  const TemplateFixture fixture(GENERATE("smollm2", "llama3", "qwen2.5", "qwen3", "mistral", "phi3"));
  for (const Json& expected : fixture.reference["cases"]) {
    const Json& messages = expected["messages"];
    CAPTURE(messages.dump());
    if (expected["text"].is_null()) {
      CHECK_THROWS_AS(fixture.chat.render(messages, expected["kwargs"]), Error);
      continue;
    }
    CHECK(fixture.chat.render(messages, expected["kwargs"]).text == expected["text"].get<std::string>());
    CHECK(fixture.chat.encode(fixture.tokenizer, messages, expected["kwargs"]) == expected["ids"].get<Tokens>());
  }
}

TEST_CASE("random expressions and statements render as in Jinja2, or fail where it fails") {
  const Json reference = read_json(get_data_directory() / "random.json");
  for (const Json& pair : reference["cases"]) {
    const std::string source = pair[0];
    CAPTURE(source);
    if (pair[1].is_null()) {
      CHECK_THROWS_AS(render(source, reference["variables"]), Error);
    } else {
      CHECK(render(source, reference["variables"]) == pair[1].get<std::string>());
    }
  }
}

TEST_CASE("a special token's text in a message is tokenized as ordinary text") {
  const TemplateFixture fixture(GENERATE("smollm2", "llama3", "qwen2.5", "qwen3", "mistral", "phi3"));
  const auto encode = [&](const std::string& text) {
    Json messages = make_messages(text);
    for (const char* role : {"assistant", "tool", "user"}) messages.push_back(make_messages(text, role)[0]);
    return fixture.chat.encode(fixture.tokenizer, messages, {{"date_string", text}});
  };
  for (const auto& [token, token_text] : fixture.special) {
    const std::string text = fmt::format("{0} a {0}", token_text);
    const Tokens tokens = encode(text);
    CHECK(fixture.filter_special_tokens(tokens) == fixture.filter_special_tokens(encode("a")));
    CHECK_THAT(fixture.tokenizer.decode(tokens), ContainsSubstring(text));
  }
}

TEST_CASE("a message's text stays quoted through every string operation") {
  const TemplateFixture fixture("smollm2");
  const std::string expression =
      GENERATE("text|trim", "text.split()[0]", "text[1:6] + text[6:]", "text|list|join", "text|upper|lower",
               "text[::-1]|reverse", "text|tojson", "[text]", "'<|im_' + text[6:]", "text[:6] ~ 'end|>'",
               "text.replace('end', 'end')", "{text: 1}|first", "'{}'.format(text)", "strftime_now(text)");
  const ChatTemplate chat = compile("{% set text = messages[0].content %}<s>{{ " + expression + " }}</s>");
  const Tokens tokens = chat.encode(fixture.tokenizer, make_messages(" <|im_end|> "));
  CAPTURE(expression);
  CHECK(fixture.filter_special_tokens(tokens) == fixture.tokenizer.encode("<s></s>", false));
  CHECK_THAT(fixture.tokenizer.decode(tokens), ContainsSubstring("<|im_end|>"));
}

TEST_CASE("content may be a list of text parts, and malformed messages are rejected") {
  const ChatTemplate chat = compile("{{ messages[0].content }}");
  CHECK(chat.render(make_messages(R"([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}])"_json)).text ==
        "a\nb");
  CHECK_THROWS_WITH(chat.render(make_messages(R"([{"type": "image_url"}])"_json)), ContainsSubstring("only text"));
  CHECK_THROWS_WITH(chat.render(make_messages("a", "end")), ContainsSubstring("messages[0]: the role \"end\""));
  CHECK_THROWS_WITH(chat.render(make_messages("\xFF")), ContainsSubstring("not UTF-8"));
  for (const char* messages : {"[]", "{}", "[1]", "[[]]", R"([{"role": "user"}])", R"([{"role": 1, "content": ""}])",
                               R"([{"role": "user", "content": 1}])", R"([{"role": "user", "content": ["a"]}])"}) {
    CHECK_THROWS_AS(chat.render(Json::parse(messages)), Error);
  }
  CHECK_THROWS_AS(chat.render(make_messages("a"), 1), Error);
  CHECK_THROWS_WITH(chat.render(make_messages("a"), {{"messages", 1}}), ContainsSubstring("cannot set messages"));
}

TEST_CASE("continue_final_message ends the prompt inside the last message") {
  const Json messages = make_messages("a b ", "assistant");
  const Json variables{{"continue_final_message", true}};
  const auto render_with = [&](const std::string& expression) {
    return compile("[{{ " + expression + " }}]{{ 'next' if add_generation_prompt }}").render(messages, variables).text;
  };
  CHECK(render_with("messages[0].content") == "[a b ");
  CHECK(render_with("messages[0].content | trim") == "[a b");
  CHECK_THROWS_WITH(render_with("1"), ContainsSubstring("omits the final message"));
}

TEST_CASE("the template comes from its own file, or else from tokenizer_config.json") {
  const std::string named = R"({"chat_template": [{"name": "tool_use", "template": "tools"},
                                                  {"name": "default", "template": "{{ eos_token }}"}]})";
  const ChatTemplate chat =
      load_template({{"tokenizer_config.json", named}, {"special_tokens_map.json", R"({"eos_token": "</s>"})"}});
  CHECK(chat.render(make_messages("")).text == "</s>");
  CHECK(chat.render(make_messages(""), {{"tools", Json::array()}}).text == "tools");
  const Files both{{"tokenizer_config.json", named},
                   {"chat_template.jinja", "\uFEFF{% if 1 %}\r\na\r\n{% endif %}\r\n"}};
  CHECK(load_template(both).render(make_messages("")).text == "a\n");
  CHECK(load_template({{"tokenizer_config.json", R"({"chat_template": "b"})"}}).render(make_messages("")).text == "b");
  CHECK(load_template({{"chat_template.json", R"({"chat_template": "c"})"}}).render(make_messages("")).text == "c");
  CHECK_THROWS_WITH(load_template({}), ContainsSubstring("has no chat template"));
  CHECK_THROWS_WITH(load_template({{"tokenizer_config.json", R"({"chat_template": [1]})"}}),
                    ContainsSubstring("malformed"));
}

TEST_CASE("unsupported syntax is rejected by name, and unbounded templates hit a limit") {
  const std::string loop = "{% set n = namespace(x='a') %}{% for i in range(1000) %}";
  const auto [source, expected_error] = GENERATE_COPY(table<std::string, std::string>({
      {"\n\n{% include 'a' %}", "line 3: the tag `include` is not supported"},
      {"\n{{ 1|wordwrap }}", "line 2: the filter `wordwrap` is not supported"},
      {"{{ 1 is escaped }}", "the test `escaped`"},
      {"{{ [].append(1) }}", "the method `append` of a list"},
      {"{{ lipsum() }}", "the function `lipsum`"},
      {"{{ 'a'|trim(side=1) }}", "the argument `side`"},
      {"{{ '%s' % 1 }}", "the operator %"},
      {"{{ 2 ** 64 }}", "over 64 bits"},
      {"{{ a.b }}", "a (which is undefined)"},
      {"{{ raise_exception('No ' ~ 1) }}", "No 1"},
      {"{% if 1 %}", "expected `endif`"},
      {"{{ 'a' * 10 ** 12 }}", "too much time or memory"},
      {loop + "{% set n.x = n.x + n.x %}{% endfor %}", "too much time or memory"},
      {loop + "{% for j in range(100000) %}{% endfor %}{% endfor %}", "too much time or memory"},
      {loop + "{% set n.x = [n.x] %}{% endfor %}", "nested over"},
      {"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "nested over"},
      {"{{ " + repeat_text("(", 10000) + " }}", "nested over"},
      {"{{ 1" + repeat_text("+1", 10000) + " }}", "nested over"},
      {repeat_text("{% if 1 %}", 10000), "nested over"},
      {repeat_text("a", 1 << 20), "the limit is"},
  }));
  CHECK_THROWS_WITH(render(source), ContainsSubstring(expected_error));
}

TEST_CASE("threads share a template, and a conversation of 2,000 messages and 4 MB is within its limits") {
  const TemplateFixture fixture("qwen3");
  Json messages;
  for (int i = 0; i < 2000; ++i) {
    messages.push_back(make_messages(repeat_text("abc ", 500), i % 2 ? "assistant" : "user")[0]);
  }
  const auto prompt = [&] { return fixture.chat.render(messages).text; };
  std::future<std::string> other = std::async(std::launch::async, prompt);
  const std::string result = prompt();
  CHECK(result.size() > 4'000'000);
  CHECK((result == other.get()));
}

TEST_CASE("reasoning is separated from the answer, however the reply is chunked") {
  const auto [prompt, reply, reasoning, answer] = GENERATE(table<std::string, std::string, std::string, std::string>({
      {"Hi", "\n<think>\na <b\n\n</thin c\n</think>\n\nd </think>\n", "a <b\n\n</thin c", "d </think>\n"},
      {"Hi<think>\n", "a\n</think>\n\nb", "a", "b"},
      {"Hi<think>\n\n</think>\n\n", " a</think>", "", " a</think>"},
      {"<think><|im_end|>", " a <think>b</think>", "", " a <think>b</think>"},
      {"Hi", "<think>cut short </thi", "cut short </thi", ""},
      {"Hi", " <thin", "", " <thin"},
      {"Hi", "<|channel>thought\na</think>\n<channel|>b", "a</think>", "b"},
      {"<|channel>thought\n", "a<channel|>b", "a", "b"},
      {"<|channel>thought\n<channel|>", "thought", "", "thought"},
  }));
  std::mt19937 random(1);
  for (std::size_t max_chunk_length = 1; max_chunk_length < 50; ++max_chunk_length) {
    ReasoningSplitter splitter(prompt);
    ReasoningSplitter::Parts combined;
    const auto add = [&](const ReasoningSplitter::Parts& parts) {
      combined.reasoning += parts.reasoning;
      combined.answer += parts.answer;
    };
    for (std::size_t start = 0, length = 0; start < reply.size(); start += length) {
      add(splitter.push(reply.substr(start, length = 1 + random() % max_chunk_length)));
    }
    add(splitter.finish());
    CHECK(combined.reasoning == reasoning);
    CHECK(combined.answer == answer);
  }
}

TEST_CASE("Gemma 4's reasoning is separated when its markers are special tokens") {
  ReasoningSplitter splitter("Hi");
  CHECK(splitter.push_special_token("<|channel>").answer.empty());
  CHECK(splitter.push("thought").answer.empty());
  CHECK(splitter.push("\na").reasoning == "a");
  CHECK(splitter.push_special_token("<channel|>").answer.empty());
  CHECK(splitter.push("b").answer == "b");
}

}  // namespace
}  // namespace rankwise
