#include <catch2/catch_test_macros.hpp>
#include <ranges>

#include "engine/tiny_engine.hpp"

namespace rankwise::testing {
namespace {

/// Checks that sharing prefills changes no result of `requests`. Returns the number of tokens that it skipped.
Index run_with_forks(const LoadedModel& model, std::vector<Request> requests, EngineConfig config) {
  Engine reference_engine(model, config);
  const std::vector<RequestResult> expected = run_requests(reference_engine, requests);
  for (Request& request : requests) request.shares_prefill = true;
  Engine engine(model, config, make_policy(model));
  const std::vector<RequestResult> results = run_requests(engine, requests);
  for (const auto [result, reference] : std::views::zip(results, expected)) {
    CHECK(result.tokens == reference.tokens);
    CHECK(flatten_logprobs(result) == flatten_logprobs(reference));
  }
  CHECK(engine.get_stats().used_page_count == 0);
  return get_world().broadcast_value(engine.get_stats().reused_token_count);
}

Request make_fork_request(std::vector<Token> prompt, std::uint64_t seed, bool scores_prompt) {
  return {std::move(prompt), GenerateTask{.max_tokens = 4,
                                          .sampling = {.temperature = 1, .seed = seed},
                                          .logprobs = LogprobsOptions{1, scores_prompt}}};
}

EngineConfig make_fork_config(Index length) {
  return {
      .context_length = length, .max_running_sequences = 4, .max_sequence_length = length, .needs_all_logits = true};
}

DEVICE_TEST("samples of one prompt compute it once, with any kind of KV cache", "[ranks]") {
  for (const char* name : {"qwen2/late-window", "variants/dynamic-rank/page-edge", "variants/mla/v3",
                           "variants/sparse/gqa", "variants/linear/gqa", "qwen3.5/plain"}) {
    const TinyModel files(name);
    const LoadedModel model = load_exact_model(files, device);
    Random random(1);
    for (const Index length : {Index{2}, Index{kPageTokens + 1}, files.get_sparse_budget().value_or(0) + 70}) {
      CAPTURE(name, length);
      const std::vector<Token> prompt = make_random_tokens(random, length);
      const std::vector requests{make_fork_request(prompt, 1, length == 2), make_fork_request(prompt, 2, false),
                                 make_fork_request(prompt, 3, false)};
      CHECK(run_with_forks(model, requests, make_fork_config(length + 4)) == 2 * (length - 1));
    }
  }
}

DEVICE_TEST("scored continuations compute each shared context once, within a cache namespace", "[ranks]") {
  const TinyModel files("llama/plain");
  const LoadedModel model = load_exact_model(files, device);
  std::vector requests{make_fork_request({1, 2, 3, 4, 5, 6}, 1, true),
                       make_fork_request({1, 2, 3, 4, 5, 7, 8}, 1, true),
                       make_fork_request({1, 2, 3, 9, 9, 9}, 1, true), make_fork_request({1, 2, 3, 9, 9, 8}, 1, true)};
  CHECK(run_with_forks(model, requests, make_fork_config(12)) == 4 + 2 + 4);
  requests[1].cache_namespace = "other";
  CHECK(run_with_forks(model, requests, make_fork_config(12)) == 2 + 4);
}

TEST_CASE("forks change no result under preemption, chunking and prefix caching") {
  const TinyModel files("qwen2/late-window");
  const LoadedModel model = load_exact_model(files, Device::cpu);
  Random random(2);
  for (int round = 0; round < 8; ++round) {
    CAPTURE(round);
    const std::vector<Token> context = make_random_tokens(random, 75);
    std::vector<Request> requests;
    for (int i = 0; i < 7; ++i) {
      std::vector prompt(std::from_range, context | std::views::take(55 + 10 * sample_uniform_index(random, 3)));
      prompt.append_range(make_random_tokens(random, sample_uniform_index(random, 3)));
      requests.push_back(make_fork_request(prompt, i, random() % 2 == 0));
      std::get<GenerateTask>(requests.back().task).max_tokens = 1 + sample_uniform_index(random, 12);
    }
    EngineConfig config = make_fork_config(90);
    config.enable_prefix_caching = round % 2 == 0;
    config.max_row_count = 20 + 9 * round;
    const Index sequence_bytes = std::ssize(Engine(model, config).get_cache_memory()) / 4;
    if (round % 4 < 2) config.kv_memory = 5 * sequence_bytes / 2;
    CHECK(run_with_forks(model, requests, config) > 0);
  }
}

}  // namespace
}  // namespace rankwise::testing
