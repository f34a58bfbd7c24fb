#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "engine/tiny_engine.hpp"

namespace rankwise::testing {
namespace {

/// Returns a drafter that proposes three tokens of `completion`, and corrupts those at multiples of `error_period`.
Drafter make_replay_drafter(Index prompt_length, const std::vector<Token>& completion, Index error_period) {
  return [=](std::span<const Token> tokens, DraftBudget /*budget*/) {
    std::vector<Token> draft;
    for (Index i = std::ssize(tokens) - prompt_length; i < std::ssize(completion) && draft.size() < 3; ++i) {
      draft.push_back(static_cast<Token>((completion[i] + (i % error_period == 0 ? 1 : 0)) % kTinyVocabSize));
    }
    return draft;
  };
}

/// A batch of greedy, sampled and penalized requests whose completions cross the end of a page, and their results
/// without speculation.
struct SpeculationCase {
  TinyModel files;
  LoadedModel model;
  Index prompt_length = files.get_sparse_budget().value_or(0) + kPageTokens - 10;
  Index length = std::min(model.get_spec().max_context_length, prompt_length + 20);
  EngineConfig config{.context_length = length, .max_running_sequences = 3, .max_sequence_length = length};
  std::vector<Request> requests;
  std::vector<RequestResult> expected;

  SpeculationCase(const std::string& name, Device device) : files(name), model(load_exact_model(files, device)) {
    Random random(5);
    for (const SamplingParams& sampling :
         {SamplingParams{}, SamplingParams{.temperature = 0.9F, .top_k = 30, .seed = 3, .frequency_penalty = 1},
          SamplingParams{.temperature = 1, .top_p = 0.9F, .seed = 4, .repetition_penalty = 1.3F}}) {
      requests.push_back({make_random_tokens(random, prompt_length),
                          GenerateTask{.max_tokens = 20, .sampling = sampling, .logprobs = LogprobsOptions{2}}});
    }
    Engine engine(model, config);
    expected = run_requests(engine, requests);
  }

  /// Checks that `batch` has the expected results. Returns each request's accepted token count.
  std::vector<Index> check_results(Engine& engine, std::vector<Request> batch) const {
    for (Request& request : batch) request.stats = std::make_shared<RequestStats>();
    const std::vector<RequestResult> results = run_requests(engine, batch);
    std::vector<Index> accepted_counts;
    for (std::size_t i = 0; i < batch.size() && get_world().is_root(); ++i) {
      CAPTURE(i);
      CHECK(results[i].tokens == expected[i].tokens);
      CHECK(flatten_logprobs(results[i]) == flatten_logprobs(expected[i]));
      accepted_counts.push_back(batch[i].stats->accepted_token_count);
      CHECK(batch[i].stats->step_count + accepted_counts.back() == std::ssize(results[i].tokens));
    }
    return accepted_counts;
  }

  /// Drafts `draft_length` tokens a step with the model in `draft_files`, for `batch_size` requests at a time.
  SchedulerStats check_draft_model(const TinyModel& draft_files, const ModelSpec& draft_spec, DraftPlacement placement,
                                   bool async_scheduling, Index batch_size = 3,
                                   std::optional<Index> draft_length = 3) const {
    EngineConfig draft_config = config;
    draft_config.max_running_sequences = batch_size;
    draft_config.max_row_count = batch_size * length;
    draft_config.speculation = Speculation::model;
    draft_config.draft_length = draft_length;
    const DraftModel draft(model, draft_files.get_directory(), draft_spec, {}, placement);
    Engine engine(model, draft_config, make_policy(model, async_scheduling), &draft);
    check_results(engine, requests);
    return engine.get_stats();
  }
};

/// Drafts by lookup, with a drafter that is mostly right, with one that is always wrong, and with the model itself.
void check_speculation(const std::string& name, Device device, bool async_scheduling) {
  CAPTURE(name, async_scheduling);
  const SpeculationCase test(name, device);
  const ModelSpec& spec = test.model.get_spec();
  std::vector<Request> requests = test.requests;
  for (const auto& [index, error_period] : {std::pair(1, 6), {2, 1}}) {
    std::get<GenerateTask>(requests[index].task).drafter =
        make_replay_drafter(test.prompt_length, test.expected[index].tokens, error_period);
  }
  EngineConfig config = test.config;
  config.speculation = Speculation::lookup;
  Engine engine(test.model, config, make_policy(test.model, async_scheduling));
  const std::vector<Index> accepted_counts = test.check_results(engine, requests);
  if (get_world().is_root()) {
    // Dynamic RoPE has a table for each position past its original length, and a chunk has only one.
    if (!name.contains("dynamic-v")) CHECK(accepted_counts[1] > 0);
    CHECK(accepted_counts[2] == 0);
  }

  const SchedulerStats stats = test.check_draft_model(test.files, spec, DraftPlacement::sharded, !async_scheduling);
  const RopeTables rope = spec.get_rope_tables();
  if (!get_world().is_root() || rope.get_table_id(test.length) != rope.get_table_id(1)) return;
  // With the same noise and penalties, a model predicts all of its own samples.
  CHECK(stats.drafted_token_count > 0);
  CHECK(stats.accepted_token_count == stats.drafted_token_count);
}

DEVICE_TEST("speculation changes no token or logprob in any family", "") {
  for (bool async_scheduling = false; const std::string& name : TinyModel::list_names()) {
    check_speculation(name, device, async_scheduling = !async_scheduling);
  }
}

DEVICE_TEST("a draft model that is often or always wrong changes no token or logprob", "[ranks]") {
  const SpeculationCase test("qwen2/late-window", device);
  const TinyModel similar("qwen2/late-window");
  similar.patch_config(R"({"sliding_window": 7})");
  const ModelSpec similar_spec = read_model_spec(similar.get_directory());
  const TinyModel unrelated("llama/plain");
  const SchedulerStats batched = test.check_draft_model(similar, similar_spec, DraftPlacement::root, true);
  const SchedulerStats alone = test.check_draft_model(similar, similar_spec, DraftPlacement::sharded, false, 1);
  const SchedulerStats wrong =
      test.check_draft_model(unrelated, read_model_spec(unrelated.get_directory()), DraftPlacement::sharded, true);
  test.check_draft_model(similar, similar_spec, DraftPlacement::sharded, true, 2, std::nullopt);
  if (!get_world().is_root()) return;
  CHECK((0 < batched.accepted_token_count && batched.accepted_token_count < batched.drafted_token_count));
  CHECK(alone.accepted_token_count == batched.accepted_token_count);
  CHECK(wrong.accepted_token_count < wrong.drafted_token_count / 10);
}

DEVICE_TEST("a hybrid draft model predicts after a rejection what it predicts from the accepted tokens alone", "") {
  constexpr Index kDraftLength = 5;
  SpeculationCase test("qwen3.5/plain", device);
  test.requests.resize(1);  // The greedy one.
  const std::vector<Token>& completion = test.expected.front().tokens;
  const TinyModel similar("qwen3.5/plain");
  similar.patch_config(R"({"text_config": {"rms_norm_eps": 0.01}})");
  const LoadedModel draft_model = load_exact_model(similar, device);
  Engine draft_engine(draft_model, test.config);
  Index expected_count = 0;
  for (Index index = 1, run_length = 0; index + 1 < std::ssize(completion); ++index) {
    Request request{test.requests.front().prompt, GenerateTask{}};
    request.prompt.append_range(std::span(completion).first(index));
    const bool is_correct = run_requests(draft_engine, {request}).front().tokens.front() == completion[index];
    run_length = is_correct && run_length < kDraftLength ? run_length + 1 : 0;
    expected_count += run_length > 0 ? 1 : 0;
  }
  const SchedulerStats stats =
      test.check_draft_model(similar, draft_model.get_spec(), DraftPlacement::sharded, true, 1, kDraftLength);
  CHECK(stats.accepted_token_count == expected_count);
  CHECK((0 < expected_count && expected_count < stats.drafted_token_count));
}

TEST_CASE("the caches of a model and its draft model share --kv-memory") {
  const TinyModel files("llama/plain");
  const LoadedModel model = load_model(files, Device::cpu);
  const DraftModel draft(model, files.get_directory(), model.get_spec(), {}, DraftPlacement::root);
  EngineConfig config =
      EngineConfig::make_serving_config(1024, 4, 20 * model.get_spec().get_page_bytes({}, DType::f32));
  CHECK(Engine(model, config).get_limits().page_count == 20);
  config.speculation = Speculation::model;
  CHECK(Engine(model, config, make_policy(model), &draft).get_limits().page_count == 10);
}

DEVICE_TEST("speculation changes no token or logprob with any kind of KV cache", "[ranks]") {
  for (const char* name :
       {"qwen2/late-window", "variants/dynamic-rank/page-edge", "variants/mla/v3", "variants/sparse/gqa"}) {
    check_speculation(name, device, true);
  }
}

DEVICE_TEST("replayed verify steps equal eager ones, bit for bit", "") {
  const TinyModel files("qwen2/late-window");
  const LoadedModel model = load_model(files, device, DType::bf16);
  // The bias makes most draft tokens correct.
  const GenerateTask task{.max_tokens = 16,
                          .sampling = {.temperature = 1, .seed = 1, .biases = {{7, 8}}},
                          .logprobs = LogprobsOptions{2},
                          .drafter = [](auto /*tokens*/, auto /*budget*/) { return std::vector<Token>{7, 7}; }};
  const auto run_with = [&](bool use_cuda_graphs) {
    const EngineConfig config{.context_length = 80,
                              .max_sequence_length = 80,
                              .use_cuda_graphs = use_cuda_graphs,
                              .speculation = Speculation::lookup};
    Engine engine(model, config, make_policy(model));
    const RequestResult result = run_requests(engine, {{std::vector<Token>(kPageTokens - 8, 3), task}}).front();
    CHECK(engine.get_stats().accepted_token_count > 0);
    return flatten_logprobs(result);
  };
  CHECK(run_with(true) == run_with(false));
}

TEST_CASE("speculation with a recurrent state is rejected by name") {
  using Catch::Matchers::ContainsSubstring;
  const TinyModel files("variants/linear/gqa");
  const LoadedModel model = load_model(files, Device::cpu);
  CHECK_THROWS_WITH(Engine(model, {.context_length = 8, .max_sequence_length = 8, .speculation = Speculation::lookup}),
                    ContainsSubstring("--speculate") && ContainsSubstring("linear attention"));
}

}  // namespace
}  // namespace rankwise::testing
