// Reproducible logprobs, and the handling of logits that are not finite.

#include <fmt/ranges.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <cstring>
#include <limits>
#include <ranges>

#include "core/files.hpp"
#include "core/json.hpp"
#include "engine/tiny_engine.hpp"
#include "models/variants.hpp"

namespace rankwise::testing {
namespace {

/// Sets the first element of `row` of `tensor` in the model's checkpoint.
void set_weight(const TinyModel& files, const std::string& tensor, Index row, float value) {
  const std::filesystem::path path = files.get_directory() / "model.safetensors";
  std::string bytes = read_file(path);
  std::uint64_t header_size = 0;
  std::memcpy(&header_size, bytes.data(), sizeof header_size);
  const Json info = Json::parse(bytes.substr(sizeof header_size, header_size)).at(tensor);
  const DType type = info.at("dtype") == "F32" ? DType::f32 : DType::bf16;
  REQUIRE(info.at("dtype") != "F16");
  const Index offset =
      info.at("data_offsets")[0].get<Index>() + row * info.at("shape")[1].get<Index>() * get_element_size(type);
  convert_elements(&value, DType::f32, &bytes.at(sizeof header_size + header_size + offset), type, 1);
  write_file(path, bytes);
}

/// Returns the logprobs of a seeded completion, and then those of the top five tokens at each of its positions.
/// Checks that scoring the same text gives the same bits.
std::vector<double> compute_exact_logprobs(Device device, int thread_count) {
  const TinyModel files("llama/plain");
  const LoadedModel model(get_world(), files.get_directory(), read_model_spec(files.get_directory()),
                          {{.device = device, .thread_count = thread_count, .exact = true}, DType::f32});
  Engine engine(model, {.context_length = 64, .max_sequence_length = 64, .needs_all_logits = true});
  const GenerateTask task{
      .max_tokens = 62, .sampling = {.temperature = 0.9F, .seed = 5}, .logprobs = LogprobsOptions{5}};
  const RequestResult sampled = run_requests(engine, {{{1}, task}}).front();
  std::vector<Token> text = sampled.tokens;
  text.insert(text.begin(), 1);
  std::vector<double> scored;
  engine.run(
      [&] { engine.submit_request({text, PromptLogprobsTask{[&](double logprob) { scored.push_back(logprob); }}}); });

  auto logprobs = sampled.logprobs | std::views::transform(&Logprobs::logprob) | std::ranges::to<std::vector>();
  CHECK(logprobs == scored);
  for (const Logprobs& position : sampled.logprobs) {
    logprobs.append_range(position.top_logprobs | std::views::transform(&Logprobs::TopLogprob::logprob));
  }
  return logprobs;
}

/// The text round-trips every bit of the values.
std::string format_logprobs(const std::vector<double>& logprobs) {
  return fmt::format("logprobs: {}\n", fmt::join(logprobs, " "));
}

DEVICE_TEST("the root prints exact logprobs", "[.][print-logprobs]") {
  const std::vector<double> logprobs = compute_exact_logprobs(device, 1);
  if (get_world().is_root()) fmt::print("{}", format_logprobs(logprobs));
}

DEVICE_TEST("exact logprobs have the same bits in sampling and scoring, for any thread count and tp_size", "") {
  const std::vector<double> expected = compute_exact_logprobs(device, 1);
  CHECK(std::ssize(expected) == 62 * 6);
  CHECK(compute_exact_logprobs(device, 3) == expected);
  const CommandLine print_command =
      make_self_command(device == Device::cuda ? "[print-logprobs][cuda]" : "[print-logprobs][cpu]");
  for (const int tp_size : {2, 3, 4}) {  // At 4, one rank has no logits.
    CAPTURE(tp_size);
    const std::string output =
        run_and_get_output(make_mpirun_command(tp_size) + print_command + CommandLine{"--out", "/dev/stderr"});
    CHECK_THAT(output, Catch::Matchers::ContainsSubstring(format_logprobs(expected)));
  }
}

DEVICE_TEST("an infinite logit of either sign fails every kind of request", "") {
  const TinyModel files("llama/plain");
  set_weight(files, "lm_head.weight", 140, GENERATE(INFINITY, -INFINITY));
  const LoadedModel model = load_model(files, device);
  for (const Request& request :
       {Request{{1}, GenerateTask{}}, Request{{1}, GenerateTask{1, {.temperature = 1, .top_k = 5}}},
        Request{{1}, GenerateTask{.logprobs = LogprobsOptions{3}}}, Request{{1}, LogitsTask{}},
        Request{{1, 2}, PromptLogprobsTask{}}}) {
    Engine engine(model, {.context_length = 8, .max_sequence_length = 8, .needs_all_logits = true});
    CHECK_THROWS_WITH(run_requests(engine, {request}),
                      Catch::Matchers::ContainsSubstring("NaN or infinity at position 0"));
  }
}

DEVICE_TEST("extreme penalties and temperatures give finite logprobs and the limiting token", "") {
  constexpr float kMax = std::numeric_limits<float>::max();
  const TinyModel files("llama/plain");
  const LoadedModel model = load_model(files, device);
  Engine engine(model, {.context_length = 16, .max_sequence_length = 16, .needs_all_logits = true}, make_policy(model));
  const std::vector<Token> prompt{7, 8, 9};
  // The biases make the prompt tokens' logits about 40, 90 and -90. Dividing either positive one by 2e-38 overflows.
  const TokenBiases biases{{7, 40}, {8, 90}, {9, -90}, {10, 60}};
  for (const auto& [penalty, expected_token] : {std::pair(2e-38F, 8), std::pair(kMax, 10)}) {
    for (const float temperature : {0.0F, 2e-38F, 1.0F, kMax}) {
      CAPTURE(penalty, temperature);
      const SamplingParams sampling{.temperature = temperature,
                                    .top_p = 0.9F,
                                    .repetition_penalty = penalty,
                                    .frequency_penalty = 2,
                                    .biases = biases};
      const RequestResult result =
          run_requests(engine,
                       {{prompt, GenerateTask{.max_tokens = 4, .sampling = sampling, .logprobs = LogprobsOptions{20}}}})
              .front();
      REQUIRE(result.tokens.size() == 4);
      if (temperature <= 1) CHECK(result.tokens.front() == expected_token);
      for (const Logprobs& position : result.logprobs) {
        CHECK(std::isfinite(static_cast<float>(position.logprob)));
        CHECK(std::isfinite(static_cast<float>(position.top_logprobs.back().logprob)));
      }
    }
  }
}

DEVICE_TEST("a NaN left in a page does not reach the page's next owner", "[ranks]") {
  constexpr Token kNanToken = 149;
  for (const char* name :
       {"llama/plain", "variants/sparse/gqa", "variants/dynamic-rank/key-norm", "variants/linear/gqa"}) {
    CAPTURE(name);
    const TinyModel files(name);
    set_weight(files, "model.embed_tokens.weight", kNanToken, NAN);
    ModelSpec spec = read_model_spec(files.get_directory());
    if (const auto budget = files.get_sparse_budget()) enable_sparse_attention(spec, *budget);
    const LoadedModel model(get_world(), files.get_directory(), spec,
                            {{.device = device, .thread_count = 1}, DType::bf16});
    Engine engine(model, {.context_length = 192, .max_sequence_length = 192, .enable_prefix_caching = true},
                  make_policy(model));
    const Request request{{1, 2, 3}, GenerateTask{70, {.biases = {{kNanToken, -100}}}}};
    int error_count = 0;
    const Request nan_request{.prompt = std::vector<Token>(192, kNanToken), .on_error = [&](auto) { ++error_count; }};
    const std::vector<RequestResult> results = run_requests(engine, {request, nan_request, request});
    CHECK(results[0].tokens.size() == (get_world().is_root() ? 70 : 0));
    CHECK(results[2].tokens == results[0].tokens);
    CHECK(error_count == (get_world().is_root() ? 1 : 0));
    CHECK(engine.get_stats().preemption_count == 0);
  }
}

}  // namespace
}  // namespace rankwise::testing
