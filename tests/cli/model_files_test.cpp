#include "cli/tiny_cli.hpp"

namespace rankwise::testing {
namespace {

TEST_CASE_METHOD(TinyCli, "an empty list in generation_config.json is the same as none") {
  create_file("chat_template.jinja", "{{ messages[0].content }}");
  const CommandLine chat =
      CommandLine{"sh", "-c", R"(echo a | "$@")", "sh"} + make_command("chat", {"-n", "4", "--temperature", "0"});
  const std::string expected = run_and_get_output(chat);
  create_file("generation_config.json", R"({"suppress_tokens": [], "begin_suppress_tokens": [], "sequence_bias": {}})");
  CHECK(run_and_get_output(chat) == expected);
  create_file("generation_config.json", R"({"suppress_tokens": [0]})");
  check_fails(chat, "suppress_tokens");
}

TEST_CASE_METHOD(TinyCli, "an escape sequence in a tensor name does not reach the terminal") {
  const std::string header = R"({"\u001b[2J.qweight": {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]}})";
  create_file("model.safetensors", static_cast<char>(header.size()) + std::string(7, '\0') + header);
  CHECK_FALSE(check_fails(make_command("generate", {"-p", "a"}), R"(\x1b[2J.qweight)").contains('\x1B'));
}

}  // namespace
}  // namespace rankwise::testing
