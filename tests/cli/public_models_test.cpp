// Compares two hub models with transformers' results, which are stored in tests/data/hub.

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_floating_point.hpp>

#include "core/json.hpp"
#include "support/process.hpp"

namespace rankwise::testing {
namespace {

void check_against_transformers(const std::string& model) {
  const Json expected = read_json("tests/data/hub/expected.json").at(model);
  for (const int rank_count : {1, 2, 3, 4}) {
    CAPTURE(rank_count);
    const auto run_json_command = [&](const CommandLine& arguments) {
      return Json::parse(
          run_and_get_output(make_mpirun_command(rank_count) +
                             make_rankwise_command(arguments + CommandLine{"--json", "--device", "cpu"})));
    };
    const Json completion =
        run_json_command({"generate", model, "-p", expected.at("prompt"), "-n", "64", "--dtype", "f32"});
    CHECK(completion.at("tokens") == expected.at("tokens"));
    CHECK(completion.at("text") == expected.at("text"));

    const Json score = run_json_command({"perplexity", model, "tests/data/hub/text.txt", "--dtype", "bf16"});
    CHECK(score.at("tokens") == expected.at("scored_tokens"));
    CHECK_THAT(score.at("perplexity").get<double>(),
               Catch::Matchers::WithinRel(expected.at("perplexity").get<double>(), 0.01));
  }
}

TEST_CASE("SmolLM2 gives transformers' greedy tokens and perplexity on 1 to 4 ranks", "[smollm2]") {
  const std::string model = "HuggingFaceTB/SmolLM2-135M-Instruct";
  run_and_get_output(make_rankwise_command({"download", model}));
  check_against_transformers(model);
}

TEST_CASE("GPT-2 gives transformers' greedy tokens and perplexity on 1 to 4 ranks", "[gpt2]") {
  const std::string model = "openai-community/gpt2";
  run_and_get_output(make_rankwise_command({"download", model}));
  check_against_transformers(model);
}

}  // namespace
}  // namespace rankwise::testing
