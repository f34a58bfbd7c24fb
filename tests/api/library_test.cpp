#include <fmt/ranges.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <ranges>

#include "core/json.hpp"
#include "core/parsing.hpp"
#include "rankwise/gqa_attention.hpp"
#include "rankwise/language_model.hpp"
#include "support/process.hpp"
#include "support/tiny_model.hpp"

namespace rankwise::testing {
namespace {

namespace fs = std::filesystem;
using Catch::Matchers::ContainsSubstring;

/// Returns the last token's output for examples/gqa_layer.cpp, computed in float64 from the definition of attention.
std::vector<double> compute_example_output() {
  constexpr int kHiddenSize = 4;
  constexpr int kLength = 5;
  constexpr int kHeadCount = 6;
  constexpr int kKvHeadCount = 3;
  constexpr int kKeySize = 16;
  constexpr int kValueSize = 8;
  const auto get_element = [](int index) { return std::sin(index * index) / 2; };  // Of the input and of both weights.
  const auto project = [&](int row, int position) {
    double sum = 0;
    for (int i = 0; i < kHiddenSize; ++i) {
      sum += get_element(row * kHiddenSize + i) * get_element(position * kHiddenSize + i);
    }
    return sum;
  };
  std::vector<double> output(kHiddenSize);
  for (int head = 0; head < kHeadCount; ++head) {
    const int kv_head = head / (kHeadCount / kKvHeadCount);
    const int key_row = (kHeadCount + kv_head) * kKeySize;
    const int value_row = (kHeadCount + kKvHeadCount) * kKeySize + kv_head * kValueSize;
    double weight_sum = 0;
    std::vector<double> weighted_values(kValueSize);
    for (int position = 0; position < kLength; ++position) {
      double score = 0;
      for (int i = 0; i < kKeySize; ++i) {
        score += project(head * kKeySize + i, kLength - 1) * project(key_row + i, position);
      }
      const double weight = std::exp(score / std::sqrt(kKeySize));
      weight_sum += weight;
      for (int i = 0; i < kValueSize; ++i) weighted_values[i] += weight * project(value_row + i, position);
    }
    for (int row = 0; row < kHiddenSize; ++row) {
      for (int i = 0; i < kValueSize; ++i) {
        output[row] += get_element((row * kHeadCount + head) * kValueSize + i) * weighted_values[i] / weight_sum;
      }
    }
  }
  return output;
}

void check_generation_options(LanguageModel& model) {
  const TokenIds prompt = model.encode("abc");
  const auto unseeded = model.generate({prompt, prompt}, {.max_tokens = 20, .temperature = 9});
  CHECK(unseeded[0].tokens != unseeded[1].tokens);
  CHECK(model.generate({prompt}, {.max_tokens = 20, .temperature = 9})[0].tokens != unseeded[0].tokens);
  const auto seeded = model.generate({prompt, prompt}, {.max_tokens = 20, .temperature = 9, .seed = 0});
  CHECK(seeded[0].tokens == seeded[1].tokens);

  // The model has no stop token of its own.
  GenerationOptions constrained{.temperature = 1, .stop_token_ids = {149}, .regex = "ab{3}c"};
  CHECK(model.generate({prompt}, constrained)[0].text == "abbbc");
  constrained.regex = "(";
  CHECK_THROWS_WITH(model.generate({prompt}, constrained), ContainsSubstring("'regex'"));

  // Ids 0 and 1 are "a" and "b". The biases select "a" until its frequency penalty exceeds their difference.
  const Generation generation =
      model.generate({prompt}, {.frequency_penalty = 2, .logit_bias = {{0, 100}, {1, 50}}, .stop = {"b"}})[0];
  CHECK(generation.stopped);
  CHECK(generation.tokens.back() == 1);
  CHECK(generation.text == std::string(generation.tokens.size() - 1, 'a'));
  CHECK(!generation.text.empty());
}

/// Checks every setting against `generate`, which tests/generation compares with `chat` and `serve`.
void check_equals_command(LanguageModel& model, const Json& expected_lines) {
  const auto generations = model.generate({model.encode("abc")}, {.max_tokens = 12,
                                                                  .temperature = 3,
                                                                  .top_k = 40,
                                                                  .top_p = 0.9F,
                                                                  .seed = 5,
                                                                  .min_p = 0.01F,
                                                                  .repetition_penalty = 1.5,
                                                                  .presence_penalty = 0.5,
                                                                  .frequency_penalty = 1,
                                                                  .logit_bias = {{1, 9}, {2, 9}},
                                                                  .stop = {"b"},
                                                                  .min_tokens = 2,
                                                                  .stop_token_ids = {2},
                                                                  .include_stop_str_in_output = true,
                                                                  .samples = 3,
                                                                  .logprobs = 2,
                                                                  .prompt_logprobs = 0});
  CHECK(generations.size() == expected_lines.size());
  for (const auto& [generation, expected] : std::views::zip(generations, expected_lines)) {
    CHECK(generation.text == expected["text"].get<std::string>());
    CHECK(generation.tokens == expected["tokens"].get<TokenIds>());
    CHECK(generation.seed == expected["seed"].get<std::uint64_t>());
    CHECK(generation.stopped == (expected["finish_reason"] == "stop"));
    const auto get_values = [](const std::vector<TokenLogprob>& logprobs) {
      return std::vector<double>(std::from_range, logprobs | std::views::transform(&TokenLogprob::logprob));
    };
    CHECK(get_values(generation.logprobs) == expected["logprobs"].get<std::vector<double>>());
    CHECK(get_values(generation.prompt_logprobs) == expected.value("prompt_logprobs", std::vector<double>()));
    CHECK(generation.logprobs.back().top_logprobs.at(1).first ==
          expected["top_logprobs"].back()[1]["token"].get<int>());
  }
}

TEST_CASE("on every rank, the library gives the results in RANKWISE_TEST_RESULTS", "[.command]") {
  const Job job;
  const TinyModel tiny("llama/plain");
  LanguageModel model(job, tiny.get_directory(),
                      {.compute = {.hardware = Hardware::cpu, .precision = Precision::f32}, .exact = true});
  check_equals_command(model, Json::parse(get_environment_variable("RANKWISE_TEST_RESULTS")));
}

TEST_CASE("the library has the sampling settings, stop handling and logprobs of `generate`") {
  const TinyModel tiny("llama/plain");
  const std::string flags =
      "-p abc --json --device cpu --dtype f32 --exact -n 12 --temperature 3 --top-k 40 --top-p 0.9 --seed 5 --min-p "
      "0.01 "
      "--repetition-penalty 1.5 --presence-penalty 0.5 --frequency-penalty 1 --logit-bias 1=9 --logit-bias 2=9 --stop "
      "b "
      "--min-tokens 2 --stop-token-ids 2 --include-stop-str-in-output --samples 3 --logprobs 2 --prompt-logprobs 0";
  std::string lines = run_and_get_output(make_rankwise_command({"generate", tiny.get_directory()}) +
                                         (flags | std::views::split(' ') | std::ranges::to<CommandLine>()));
  lines.pop_back();
  std::ranges::replace(lines, '\n', ',');
  run_and_get_output(CommandLine{"env", "RANKWISE_TEST_RESULTS=[" + lines + "]"} + make_mpirun_command(2) +
                     make_self_command("[command]"));
}

TEST_CASE("on every rank, the library's model options give the logprobs in RANKWISE_TEST_RESULTS", "[.options]") {
  const Job job;
  const TinyModel tiny("llama/plain");
  const Json expected = Json::parse(get_environment_variable("RANKWISE_TEST_RESULTS"));
  ModelOptions options{.compute = {.hardware = Hardware::cpu, .precision = Precision::f32},
                       .exact = true,
                       .quantize = Quantization::int8,
                       .fp8_kv_cache = true,
                       .split_kv_by_sequence = true};
  for (const std::string& source : std::vector<std::string>{"off", "lookup", tiny.get_directory()}) {
    options.speculate = source;
    LanguageModel model(job, tiny.get_directory(), options);
    const Generation generation = model.generate({model.encode("abcabc")}, {.max_tokens = 12, .logprobs = 0})[0];
    CHECK(std::ranges::equal(generation.logprobs, expected["logprobs"].get<std::vector<double>>(), {},
                             &TokenLogprob::logprob));
  }
  tiny.patch_config(R"({"vocab_size": 151})");
  const TinyModel target("llama/plain");
  CHECK_THROWS_WITH(LanguageModel(job, target.get_directory(), options), ContainsSubstring("vocabulary mismatch"));
}

TEST_CASE("the library has the quantization, KV cache and speculation options of `generate`") {
  const TinyModel tiny("llama/plain");
  const std::string result = run_and_get_output(
      make_rankwise_command({"generate", tiny.get_directory(), "-p", "abcabc", "--json", "--device=cpu", "--dtype=f32",
                             "--exact", "-n", "12", "--logprobs=0", "--quantize=int8", "--kv-dtype=fp8"}));
  run_and_get_output(CommandLine{"env", "RANKWISE_TEST_RESULTS=" + result} + make_mpirun_command(2) +
                     make_self_command("[options]"));
}

TEST_CASE("every rank gets transformers' tokens, and a failed call leaves the model usable", "[.ranks]") {
  const Job job;
  const TinyModel tiny("llama/dynamic-v5");
  write_file(tiny.get_directory() / "chat_template.jinja", "{{ messages[0].content }} b");
  const ComputeOptions compute{.hardware = Hardware::cpu, .precision = Precision::f32};
  LanguageModel model(job, tiny.get_directory(), {.compute = compute});
  CHECK(model.encode_chat({{"user", "a"}}) == model.encode("a b"));

  TokenIds prompt = TinyModel::get_default_prompt();
  prompt.resize(kGreedyPromptLength);
  CHECK_THROWS_WITH(model.generate({prompt, {kTinyVocabSize}}), ContainsSubstring("out of range"));
  const auto throw_error = [](std::size_t, std::string_view) { throw std::runtime_error("enough"); };
  CHECK_THROWS_WITH(model.generate({prompt, prompt}, {.on_text = throw_error}), "enough");

  const TokenIds expected = tiny.read_reference_continuation();
  std::vector<std::string> streamed(2);
  const auto collect = [&](std::size_t index, std::string_view text) { streamed.at(index) += text; };
  const auto generations = model.generate({{1, 2}, prompt}, {.max_tokens = std::ssize(expected), .on_text = collect});
  CHECK(generations.at(1).tokens == expected);
  CHECK(!generations.at(1).text.empty());
  CHECK(streamed[1] == (job.is_root() ? generations[1].text : ""));
  check_generation_options(model);

  // With one key, attention returns its value: 5 · (3 · 2).
  const GqaConfig config{.hidden = 1, .heads = 1, .kv_heads = 1, .key_size = 1, .value_size = 1};
  const GqaAttention layer(job, config, {.qkv = {1, 1, 3}, .output = {5}}, compute);
  const std::vector<float> x{7, 2};
  CHECK(layer({std::span(x).first(1), 1, 1}, {std::span(x).last(1), 1, 1}) == std::vector<float>{30});
  // Each rank fails with its own message, so only a barrier at the end of the call can give all of them the root's.
  const Sequences invalid_input{x, 1, 3 + job.rank()};
  CHECK_THROWS_WITH(layer(invalid_input), ContainsSubstring("[1, 3, 1]"));
  CHECK_THROWS_WITH(layer(invalid_input, {x, 1, 2}), ContainsSubstring("[1, 3, 1]"));
  CHECK_THROWS_WITH(GqaAttention(job, config, tiny.get_directory(), compute), ContainsSubstring("qkv_proj.weight"));
}

TEST_CASE("the library works alone and on two ranks") {
  run_and_get_output(make_self_command("[ranks]"));
  run_and_get_output(make_mpirun_command(2) + make_self_command("[ranks]"));
}

TEST_CASE("once installed and moved, the program and the examples built against it run on two ranks", "[install]") {
  const TemporaryDirectory directory;
  const fs::path prefix = directory.get_path() / "moved";
  const fs::path build = directory.get_path() / "examples";
  run_and_get_output({RANKWISE_CMAKE, "--install", RANKWISE_BUILD, "--prefix", directory.get_path() / "installed"});
  fs::rename(directory.get_path() / "installed", prefix);
  run_and_get_output({RANKWISE_CMAKE, "-S", prefix / "share/doc/rankwise/examples", "-B", build, "-G",
                      RANKWISE_GENERATOR, "-DCMAKE_PREFIX_PATH=" + prefix.string(),
                      "-DCMAKE_CXX_COMPILER=" + std::string(RANKWISE_COMPILER),
                      "-DCMAKE_CXX_FLAGS=" + std::string(RANKWISE_COMPILER_FLAGS)});
  run_and_get_output({RANKWISE_CMAKE, "--build", build});
  CHECK_THAT(run_and_get_output({"ldd", prefix / "bin/rankwise", build / "generate"}), !ContainsSubstring("/.deps/"));

  // The libraries that are loaded on first use must not come from the checkout either.
  for (const fs::path library : std::initializer_list<const char*>{RANKWISE_WHEEL_LIBRARIES}) {
    CHECK(fs::is_regular_file(fs::symlink_status(prefix / "lib/rankwise" / library)));
  }

  // An empty entry in the search path would load libraries from the working directory.
  for (const fs::path& program : {prefix / "bin/rankwise", fs::path(RANKWISE_BUILD) / "rankwise"}) {
    CHECK_THAT(run_process({"env", "--unset=LD_LIBRARY_PATH", "LD_DEBUG=libs", program, "--version"}).errors,
               !ContainsSubstring("trying file=lib"));
  }

  const TinyModel tiny("llama/plain");
  const CommandLine generate{"generate", tiny.get_directory(), "-p", "a b c", "-n", "32", "--tp", "2"};
  const std::string expected = run_and_get_output(make_rankwise_command(generate));
  CHECK(run_and_get_output(CommandLine{prefix / "bin/rankwise"} + generate) == expected);
  CHECK(run_and_get_output(make_mpirun_command(2) + CommandLine{build / "generate", tiny.get_directory(), "a b c"}) ==
        expected);
  CHECK_THAT(run_and_get_output(make_mpirun_command(2) + CommandLine{build / "gqa_layer"}),
             ContainsSubstring(fmt::format("[{:.3f}]", fmt::join(compute_example_output(), ", "))));
}

}  // namespace
}  // namespace rankwise::testing
