#include <cmath>

#include "cli/tiny_cli.hpp"
#include "core/json.hpp"
#include "support/stored_tensors.hpp"

namespace rankwise::testing {
namespace {

constexpr const char* kLengthFlag = "--num-speculative-tokens=4";

TEST_CASE_METHOD(TinyCli, "--speculate gives the same tokens and logprobs in fewer steps, at every tp_size") {
  // A negative penalty makes the completion repeat itself.
  const CommandLine generate = make_command("generate", {"-p", "abcabc", "-n", "60", "--seed", "3", "--logprobs", "2",
                                                         "--frequency-penalty", "-1", "--exact", "--json"});
  const Json expected = Json::parse(run_and_get_output(generate + CommandLine{"--speculate", "off"}));
  CHECK(expected.at("steps") == 60);
  const TinyModel draft("qwen2/late-window");
  for (const std::string& source : CommandLine{"lookup", draft.get_directory()}) {
    // The first is the adaptive draft length, which depends on measured times.
    for (const CommandLine& flags : std::vector<CommandLine>{{},
                                                             {kLengthFlag, "--tp", "2", "--tensor-split", "3,1"},
                                                             {kLengthFlag, "--tp", "3"},
                                                             {kLengthFlag, "--tp", "3", "--kv-split", "sequence"}}) {
      CAPTURE(source, flags);
      const CommandResult result = run_process(generate + CommandLine{"--speculate", source, "--verbose"} + flags);
      Json line = Json::parse(result.output);
      const Index step_count = line.at("steps");
      if (!flags.empty()) CHECK(step_count < 60);
      CHECK_THAT(result.errors, ContainsSubstring(fmt::format("accepted {} of ", 60 - step_count)));
      line["steps"] = 60;
      CHECK(line == expected);
    }
  }
}

TEST_CASE_METHOD(TinyCli, "a draft model is quantized as the model is") {
  const CommandLine generate = make_command("generate", {"-p", "abc", "-n", "101", "--seed", "1", "--quantize", "int4",
                                                         "--kv-dtype", "fp8", "--exact", "--json"});
  const Json line =
      Json::parse(run_and_get_output(generate + CommandLine{"--speculate", get_directory(), kLengthFlag}));
  CHECK(line.at("tokens") == Json::parse(run_and_get_output(generate)).at("tokens"));
  CHECK(line.at("steps") == 1 + 100 / 5);
}

TEST_CASE_METHOD(TinyCli, "--speculate rejects a draft model that is missing, recurrent or of another vocabulary") {
  const auto check_rejected = [&](const std::string& source, const std::string& message) {
    check_fails(make_command("generate", {"-p", "a", "--speculate", source}), message);
  };
  check_rejected(get_path("missing"), "--speculate takes off, lookup or a draft model");
  check_rejected(TinyModel("variants/linear/gqa").get_directory(), "the draft model has linear attention");

  const TinyModel draft("llama/plain");
  draft.patch_config(R"({"vocab_size": 160})");
  check_rejected(draft.get_directory(), "vocabulary mismatch: vocab_size is 150 in the model and 160 in the draft");
  draft.patch_config(R"({"vocab_size": 150})");
  Json tokenizer = read_json(draft.get_directory() / "tokenizer.json");
  Json& ids = tokenizer.at("model").at("vocab");
  std::swap(ids.at("a"), ids.at("b"));
  write_file(draft.get_directory() / "tokenizer.json", tokenizer.dump());
  check_rejected(draft.get_directory(), R"(is "a" in the model and "b" in the draft model)");

  check_fails(make_command("generate", {"-p", "a", kLengthFlag}), "requires --speculate");
}

TEST_CASE_METHOD(TinyCli, "a draft model may have more vocabulary padding than the model") {
  const auto resize_vocabulary = [](const TinyModel& files, Index size) {
    auto tensors = read_stored_tensors(files.get_directory());
    for (const char* name : {"model.embed_tokens.weight", "lm_head.weight"}) {
      StoredTensor& table = tensors.at(name);
      table.bytes = (table.bytes + table.bytes).substr(0, table.bytes.size() / kTinyVocabSize * size);
      table.shape.front() = size;
    }
    write_stored_tensors(files.get_directory(), tensors);
    files.patch_config(Json{{"vocab_size", size}}.dump());
  };
  const TinyModel draft("llama/plain");
  resize_vocabulary(*this, 128);
  resize_vocabulary(draft, 256);
  const CommandLine generate = make_command("generate", {"-p", "abc", "-n", "40", "--seed", "1", "--exact", "--json"});
  const Json line =
      Json::parse(run_and_get_output(generate + CommandLine{"--speculate", draft.get_directory(), kLengthFlag}));
  CHECK(line.at("steps") < 40);
  CHECK(line.at("tokens") == Json::parse(run_and_get_output(generate)).at("tokens"));
}

TEST_CASE_METHOD(TinyCli, "bench times a verify case, and rejects one that exceeds a step") {
  const Json line = Json::parse(run_and_get_output(make_command("bench", {"verify:2:66:5", "--no-limit", "--json"})));
  CHECK(std::round(line.at("tokens_per_second").get<double>() * line.at("ms").get<double>() / 1e3) == 10);
  check_fails(make_command("bench", {"verify:32:66:16", "--no-limit", "--json"}), "use a smaller BATCH or TOKENS");
}

}  // namespace
}  // namespace rankwise::testing
