// Models with recurrent and full layers, whose states and KV pages share one pool.

#include <catch2/catch_test_macros.hpp>

#include "engine/tiny_engine.hpp"
#include "models/variants.hpp"

namespace rankwise::testing {
namespace {

DEVICE_TEST("a hybrid's snapshots and rollbacks change no logprob, with either cache split", "[ranks]") {
  constexpr Index kHybridContextLength = 300;
  const TinyModel files("qwen3.5/plain");
  Random random(9);
  const std::vector<Token> text = make_random_tokens(random, 200);
  const auto complete_prefix = [&](Engine& engine, Index length) {
    // The bias makes most draft tokens correct.
    const GenerateTask task{.max_tokens = 12,
                            .sampling = {.temperature = 1, .seed = 1, .biases = {{7, 6}}},
                            .logprobs = LogprobsOptions{},
                            .drafter = [](auto /*tokens*/, auto /*budget*/) { return std::vector<Token>{7, 7, 7}; }};
    const RequestResult result = run_requests(engine, {{{text.begin(), text.begin() + length}, task}}).front();
    return result.logprobs | std::views::transform(&Logprobs::logprob) | std::ranges::to<std::vector>();
  };

  for (const auto& [splits_sequence, exact] : {std::pair{false, true}, {true, true}, {true, false}}) {
    CAPTURE(splits_sequence, exact);
    ModelSpec spec = read_model_spec(files.get_directory());
    if (splits_sequence) enable_sequence_split(spec);
    const LoadedModel model(get_world(), files.get_directory(), spec,
                            {{.device = device, .thread_count = 1, .exact = exact}, DType::f32});
    EngineConfig config{.context_length = kHybridContextLength, .max_sequence_length = kHybridContextLength};
    Engine reference_engine(model, config);
    config.enable_prefix_caching = true;
    config.speculation = Speculation::lookup;
    Engine engine(model, config, make_policy(model));
    for (const Index length : {130, 200, 129}) {
      const std::vector<double> expected = complete_prefix(reference_engine, length);
      const std::vector<double> actual = complete_prefix(engine, length);
      CHECK(std::ranges::equal(actual, expected,
                               [&](double a, double b) { return std::abs(a - b) <= (exact ? 0 : 1e-4); }));
    }
    if (!get_world().is_root()) continue;
    const SchedulerStats stats = engine.get_stats();
    CHECK(stats.reused_token_count == 2 * 128);
    CHECK((stats.accepted_token_count > 0 && stats.accepted_token_count < stats.drafted_token_count));
  }
}

TEST_CASE("a hybrid's states take less than a page more than their size, and do not enlarge the largest page") {
  const TinyModel files("qwen3.5/plain");
  files.patch_config(R"({"text_config": {"num_attention_heads": 16, "head_dim": 256, "linear_num_key_heads": 16,
      "linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128}})");
  const ModelSpec spec = read_model_spec(files.get_directory());
  for (int tp_size = 1; tp_size <= 20; ++tp_size) {
    CAPTURE(tp_size);
    Index page_bytes = 0;
    Index kv_bytes = 0;
    Index state_bytes = 0;
    for (Shard shard{0, tp_size}; shard.rank < tp_size; ++shard.rank) {
      page_bytes = std::max(page_bytes, spec.get_page_bytes(shard, DType::bf16));
      kv_bytes = std::max(kv_bytes, kPageTokens * spec.get_kv_bytes_per_token(shard, DType::bf16));
      state_bytes = std::max(state_bytes, spec.get_state_bytes(shard));
    }
    CHECK(page_bytes == kv_bytes);
    CHECK(spec.get_cache_layout({0, tp_size}, DType::bf16).groups.get_state_page_count() ==
          ceil_div(state_bytes, page_bytes));
  }
}

}  // namespace
}  // namespace rankwise::testing
