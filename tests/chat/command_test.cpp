#include <sstream>

#include "cli/tiny_cli.hpp"
#include "core/json.hpp"

namespace rankwise::testing {
namespace {

/// A model whose template concatenates the messages, so that `generate` can be given the same prompt.
struct TinyChat : TinyCli {
  TinyChat() {
    create_file("chat_template.jinja", "{{ lead }}{% for message in messages %}{{ message.content }}.{% endfor %}");
  }

  CommandLine make_chat_command(const std::string& input, const CommandLine& arguments) const {
    return CommandLine{"sh", "-c", R"(exec "$@" < "$0")", create_file("input", input)} +
           make_command("chat", arguments);
  }

  std::vector<Json> run_chat(const std::string& input, const CommandLine& arguments) const {
    std::istringstream lines(
        run_and_get_output(make_chat_command(input, arguments + CommandLine{"--json", "-n", "8", "--dtype", "f32"})));
    std::vector<Json> result;
    for (std::string line; std::getline(lines, line);) result.push_back(Json::parse(line));
    return result;
  }

  Json generate_tokens(const std::string& prompt, const CommandLine& arguments = {}) const {
    const CommandLine all_arguments = arguments + CommandLine{"-p", prompt, "--json", "-n", "8", "--dtype", "f32"};
    return Json::parse(run_and_get_output(make_command("generate", all_arguments)))["tokens"];
  }
};

TEST_CASE_METHOD(TinyChat, "each reply continues the whole conversation, and reuses its cache") {
  const std::string system(150, 'z');
  for (const char* ranks : {"1", "2"}) {
    const std::vector<Json> turns =
        run_chat("\uFEFFab\r\n\r\n \ncd\n/clear\nab",
                 {"--tp", ranks, "--system", system, "--template-kwargs", R"({"lead": "q"})"});
    REQUIRE(turns.size() == 3);
    const std::string first_prompt = "q" + system + ".ab.";
    CHECK(turns[0]["tokens"] == generate_tokens(first_prompt));
    CHECK(turns[1]["tokens"] == generate_tokens(first_prompt + turns[0]["text"].get<std::string>() + ".cd."));
    CHECK(turns[2]["tokens"] == turns[0]["tokens"]);
    CHECK(turns[0]["cached_tokens"] == 0);
    CHECK(turns[1]["cached_tokens"] == 128);
  }
}

TEST_CASE_METHOD(TinyChat, "speculation changes no reply") {
  const auto run_with = [&](const CommandLine& flags) {
    const CommandLine common{"--exact", "--system", std::string(150, 'z'), "--seed", "1", "--frequency-penalty", "-1"};
    std::vector<Json> replies;
    for (const Json& turn : run_chat("ab\ncd\n/clear\nab", common + flags)) replies.push_back(turn.at("tokens"));
    return replies;
  };
  const std::vector<Json> expected = run_with({});
  REQUIRE(expected.size() == 3);
  CHECK(run_with({"--speculate", "lookup"}) == expected);
  CHECK(run_with({"--speculate", get_directory(), "--num-speculative-tokens", "3", "--tp", "2"}) == expected);
}

TEST_CASE_METHOD(TinyChat, "flags override generation_config.json, whose other defaults apply") {
  create_file("generation_config.json", R"({"do_sample": true, "temperature": 3, "top_k": 9, "top_p": 0.1})");
  const std::vector<Json> turns = run_chat("ab\n/exit\ncd\n", {"--seed", "1", "--top-p", "1"});
  REQUIRE(turns.size() == 1);
  CHECK(turns[0]["tokens"] == generate_tokens("ab.", {"--seed", "1", "--temperature", "3", "--top-k", "9"}));
}

TEST_CASE_METHOD(TinyChat, "a full context, bad flags and a missing template are explained") {
  const CommandResult result = run_process(make_chat_command("ab\ncd\n", {"--max-context", "12"}));
  CHECK_THAT(result.errors, ContainsSubstring("the reply ends here because the context of 12 tokens is full"));
  check_fails(make_chat_command(std::string(2000, 'a'), {"--tp", "2"}), "the context is full");
  check_fails(make_chat_command("", {"--template-kwargs", "{"}), "should be a JSON object");
  check_fails(make_chat_command("", {"--top-p", "2"}), "top-p");
  std::filesystem::remove(get_path("chat_template.jinja"));
  check_fails(make_chat_command("", {}), "has no chat template");
}

}  // namespace
}  // namespace rankwise::testing
