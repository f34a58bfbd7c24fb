#include <mpi.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <set>

#include "core/files.hpp"
#include "core/json.hpp"
#include "engine/tiny_engine.hpp"
#include "models/variants.hpp"
#include "support/host_matrix.hpp"

namespace {

std::int64_t reductions_until_failure = 0;  ///< If positive, that all-reduce throws.

}  // namespace

// MPI's profiling interface lets a program wrap a call. This one can be made to fail.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
int MPI_Allreduce(const void* source, void* target, int count, MPI_Datatype type, MPI_Op op, MPI_Comm group) {
  if (--reductions_until_failure == 0) rankwise::fail("injected device error");
  return PMPI_Allreduce(source, target, count, type, op, group);
}

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
int MPI_Iallreduce(const void* source, void* target, int count, MPI_Datatype type, MPI_Op op, MPI_Comm group,
                   MPI_Request* request) {
  if (--reductions_until_failure == 0) rankwise::fail("injected device error");
  return PMPI_Iallreduce(source, target, count, type, op, group, request);
}

namespace rankwise::testing {
namespace {

using Catch::Matchers::ContainsSubstring;

DEVICE_TEST("a windowed model runs in a cache too small for its sequence, and sees only its window", "") {
  const TinyModel files("mistral/window");
  const LoadedModel model = load_model(files, device);
  Random random(7);
  const Request request{make_random_tokens(random, 5000), GenerateTask{.max_tokens = 80}};
  Engine engine(model, {.context_length = 8192, .max_sequence_length = 5080});
  CHECK(engine.get_limits().page_count * kPageTokens < 5000);
  // Two layers with a window of nine see only the last 17 tokens, at the positions that they have.
  Request tail = request;
  std::fill(tail.prompt.begin(), tail.prompt.end() - 17, 0);
  const std::vector<RequestResult> results = run_requests(engine, {request, tail});
  CHECK(results[0].tokens.size() == 80);
  CHECK(results[0].tokens == results[1].tokens);
}

DEVICE_TEST("a model that mixes window and full layers frees its window layers' pages, and keeps its logits", "") {
  constexpr Index kPageCount = 10;
  constexpr Index kLength = kPageCount * kPageTokens;
  const TinyModel files("qwen2/late-window");
  const LoadedModel model(get_world(), files.get_directory(), read_model_spec(files.get_directory()),
                          {{.device = device, .thread_count = 1, .exact = true}, DType::f32});
  Random random(7);
  std::vector<Token> tokens = files.get_prompt();
  tokens.append_range(make_random_tokens(random, kLength - std::ssize(tokens)));
  EngineConfig config{.context_length = kLength, .max_sequence_length = kLength, .needs_all_logits = true};

  // In a single step, no page expires.
  DevicePolicy single_step = make_policy(model, false);
  single_step.max_step = {kLength, kLength};
  Engine reference_engine(model, config, single_step);
  REQUIRE(reference_engine.get_limits().page_count == 2 * kPageCount);
  const std::vector<float> expected = run_requests(reference_engine, {{tokens, LogitsTask{}}}).front().values;

  config.max_row_count = 16;
  Engine engine(model, config);
  std::vector<float> logits;
  Index peak_page_count = 0;
  const auto on_row = [&](std::span<const float> row) {
    logits.append_range(row);
    peak_page_count = std::max(peak_page_count, engine.get_stats().used_page_count);
  };
  engine.run([&] { engine.submit_request({tokens, LogitsTask{on_row}}); });
  CHECK(peak_page_count == kPageCount + 2);
  CHECK(std::ssize(engine.get_cache_memory()) ==
        (kPageCount + 2) * kPageTokens * model.get_spec().get_kv_bytes_per_token({}, DType::f32) / 2);
  CHECK((logits == expected));
  const std::span transformers_rows = std::span(logits).first(files.get_prompt().size() * kTinyVocabSize);
  CHECK(files.compute_max_error(transformers_rows) < get_logit_tolerance(DType::f32));
}

DEVICE_TEST("a stop token is not sampled before min_tokens", "") {
  const TinyModel files("llama/plain");
  const LoadedModel model = load_model(files, device);
  Engine engine(model, {.context_length = 16, .max_sequence_length = 16}, make_policy(model, GENERATE(false, true)));
  const GenerateTask task{
      .max_tokens = 10, .sampling = {.biases = {{7, 100}}}, .stop_tokens = {7}, .min_tokens = GENERATE(0, 1, 4)};
  const std::vector<Token> tokens = run_requests(engine, {{{1, 2}, task}}).front().tokens;
  CHECK(std::ssize(tokens) == task.min_tokens + 1);
  CHECK(tokens.back() == 7);
}

DEVICE_TEST("every case gives transformers' logits and log-probabilities through the engine", "") {
  const std::vector<Token> tokens = TinyModel::get_default_prompt();
  for (const std::string& name : TinyModel::list_names()) {
    for (const DType type : {DType::f32, DType::bf16}) {
      CAPTURE(name, get_dtype_name(type));
      const TinyModel files(name);
      const LoadedModel model = load_model(files, device, type);
      Engine engine(
          model,
          {.context_length = 80, .max_running_sequences = 2, .max_sequence_length = 80, .needs_all_logits = true});
      const std::vector<RequestResult> results =
          run_requests(engine, {{tokens, LogitsTask{}, 40}, {tokens, PromptLogprobsTask{}}});
      CHECK(files.compute_max_error(results[0].values) < get_logit_tolerance(type));

      const std::vector<float> logits = files.read_reference_logits();
      std::vector<float> actual;
      std::vector<float> expected;
      for (Index next = kReferenceStep; next < std::ssize(tokens); next += kReferenceStep) {
        const auto row = std::span(logits).subspan(actual.size() * kTinyVocabSize, kTinyVocabSize);
        double exp_sum = 0;
        for (const double logit : row) exp_sum += std::exp(logit);
        expected.push_back(static_cast<float>(row[tokens[next]] - std::log(exp_sum)));
        actual.push_back(results[1].values.at(next - 1));
      }
      CHECK(compute_relative_error(actual, expected) < get_logit_tolerance(type));
    }
  }
}

DEVICE_TEST("a sequence in a batch matches its unbatched result, with more requests than batch slots and pages", "") {
  constexpr Index kPageCount = 14;
  constexpr Index kContextLength = kPageCount * kPageTokens;
  for (const char* name : {"llama/plain", "phi3/window", "phi3/longrope-v4"}) {
    Random random(1);
    std::vector<Request> requests;
    // The CPU takes two steps over the longest prompt, and either device over its logits.
    for (const Index length : {1, 600, 25, 64, 63, 130, 30, 2, 300, 28, 5, 70}) {
      const SamplingParams sampling{length % 2 == 0 ? 0 : 0.8F, 20, 0.9F, random()};
      requests.push_back(
          {make_random_tokens(random, length), GenerateTask{20, sampling, make_random_tokens(random, 6)}});
      if (length % 10 == 0) requests.push_back({make_random_tokens(random, length), LogitsTask{}, length - 5});
      if (length % 5 == 0) requests.push_back({make_random_tokens(random, length), PromptLogprobsTask{}});
    }
    // This request is admitted only after every page has been released.
    requests.push_back({make_random_tokens(random, kContextLength - 2), GenerateTask{20}});

    const TinyModel files(name);
    const LoadedModel model = load_model(files, device);
    const Index memory = kContextLength * model.get_spec().get_kv_bytes_per_token({}, DType::f32);
    Engine batched_engine(model, {kContextLength, 5, kContextLength, true, memory});
    REQUIRE(batched_engine.get_limits().page_count == kPageCount);
    const std::vector<RequestResult> batched = run_requests(batched_engine, requests);
    CHECK(batched.back().tokens.size() == 3);

    std::set<std::size_t> lengths;
    for (std::size_t i = 0; i < requests.size(); ++i) {
      CAPTURE(name, i);
      Engine reference_engine(model, {kContextLength, 1, kContextLength, true});
      const RequestResult reference = run_requests(reference_engine, {requests[i]}).front();
      CHECK(batched[i].tokens == reference.tokens);
      // On a GPU, the order of a sum depends on the step's shape.
      if (reference.tokens.empty()) {
        CHECK(compute_relative_error(batched[i].values, reference.values) <= (device == Device::cpu ? 0 : 1e-5));
      }
      lengths.insert(reference.tokens.size());
    }
    CHECK((lengths.size() > 3 && lengths.contains(20)));  // Stop tokens ended some completions, and the limit others.
  }
}

/// Runs prompts with a common prefix in an undersized cache, with and without asynchronous scheduling.
void check_preemption(const LoadedModel& model) {
  constexpr Index kContextLength = 7 * kPageTokens;
  Random random(3);
  const std::vector<Token> common = make_random_tokens(random, 200);
  std::vector<Request> requests;
  for (const Index length : {3, 20, 1, 9, 130, 200, 128, 130, 70}) {
    const SamplingParams sampling{
        .temperature = 0.8F, .top_k = 20, .seed = random(), .frequency_penalty = length % 2 == 0 ? 0.3F : 0};
    requests.push_back({{common.begin(), common.begin() + length}, GenerateTask{140, sampling}});
  }
  Engine reference_engine(model, {.context_length = kContextLength, .max_sequence_length = kContextLength});
  const std::vector<RequestResult> reference = run_requests(reference_engine, requests);

  const KvCacheGroups groups = model.get_spec().get_cache_layout().groups;
  const Index page_count = 7 * std::ranges::count(groups.specs, 0, &KvCacheSpec::expiry_position);
  for (const bool async_scheduling : {false, true}) {
    CAPTURE(async_scheduling);
    Engine batched_engine(model,
                          {.context_length = kContextLength,
                           .max_running_sequences = 4,
                           .max_sequence_length = kContextLength,
                           .kv_memory = page_count * model.get_spec().get_page_bytes({}, DType::f32),
                           .enable_prefix_caching = true},
                          make_policy(model, async_scheduling));
    const std::vector<RequestResult> batched = run_requests(batched_engine, requests);
    for (std::size_t i = 0; i < requests.size(); ++i) CHECK(batched[i].tokens == reference[i].tokens);
    const SchedulerStats stats = batched_engine.get_stats();

    CHECK(stats.used_page_count == 0);
    CHECK((stats.reused_token_count > 0) == batched_engine.get_limits().shares_pages());
    if (std::ranges::contains(groups.specs, KvCacheSpec{})) CHECK(stats.preemption_count > 0);
  }
}

DEVICE_TEST("preemption and prefix caching change no result", "") {
  for (const char* name :
       {"llama/plain", "mistral/window", "qwen2/late-window", "llama/dynamic-v5", "phi3/longrope-v4"}) {
    CAPTURE(name);
    check_preemption(load_model(TinyModel(name), device));
  }
}

DEVICE_TEST("preemption and prefix caching change no attention variant's result", "") {
  for (const std::string name : {"linear/gqa", "dynamic-rank/page-edge", "low-rank/biases", "mla/v3", "sparse/gqa"}) {
    CAPTURE(name);
    const Json variant = read_json("tests/data/variants/" + name + ".json");
    const TemporaryDirectory directory;
    write_file(directory.get_path() / "config.json", variant["config"].dump());
    write_file(directory.get_path() / "model.safetensors",
               read_file("tests/data/" + variant["weights"].get<std::string>() + "/model.safetensors"));
    ModelSpec spec = read_model_spec(directory.get_path());
    if (variant.contains("sparse_budget")) enable_sparse_attention(spec, 3 * kPageTokens);
    check_preemption({get_world(), directory.get_path(), spec, {{.device = device, .thread_count = 1}, DType::f32}});
  }
}

/// Returns the greedy token after `prompt` and `completion`, with transformers' and OpenAI's penalties.
Index find_penalized_argmax(std::span<const float> logits, const SamplingParams& sampling,
                            std::span<const Token> prompt, std::span<const Token> completion) {
  std::vector<double> row(logits.begin(), logits.end());
  for (const auto& [token, bias] : sampling.biases) row[token] += bias;
  for (Token token = 0; double& logit : row) {
    const auto count = static_cast<double>(std::ranges::count(completion, token));
    if (std::ranges::count(prompt, token++) > 0 || count > 0) {
      logit *= logit < 0 ? sampling.repetition_penalty : 1 / sampling.repetition_penalty;
    }
    if (count > 0) logit -= sampling.presence_penalty + count * sampling.frequency_penalty;
  }
  return std::ranges::max_element(row) - row.begin();
}

DEVICE_TEST("biases and penalties follow each sequence's own prompt and completion", "[ranks]") {
  const TinyModel files("llama/llama3-v4");
  const LoadedModel model = load_model(files, device);
  Random random(21);
  const std::vector<Token> prompt = make_random_tokens(random, 30);
  const std::vector<SamplingParams> settings{{},
                                             {.repetition_penalty = 1.7F},
                                             {.presence_penalty = 1.5F},
                                             {.frequency_penalty = -0.4F},
                                             {.biases = {{0, 3}, {149, 2.5F}}},
                                             {.repetition_penalty = 1.3F,
                                              .presence_penalty = -1,
                                              .frequency_penalty = 0.7F,
                                              .biases = {{prompt[0], 4}, {70, 5}}}};
  std::vector<Request> requests;
  requests.reserve(settings.size());
  for (const SamplingParams& sampling : settings) requests.push_back({prompt, GenerateTask{40, sampling}});

  for (const bool async_scheduling : {false, true}) {
    Engine engine(
        model, {.context_length = 80, .max_running_sequences = 6, .max_sequence_length = 80, .needs_all_logits = true},
        make_policy(model, async_scheduling));
    const std::vector<RequestResult> results = run_requests(engine, requests);
    for (std::size_t i = 0; i < settings.size(); ++i) {
      CAPTURE(async_scheduling, i);
      const std::span completion = results[i].tokens;
      std::vector<Token> all = prompt;
      std::ranges::copy(completion, std::back_inserter(all));
      const std::vector<float> logits = run_requests(engine, {{all, LogitsTask{}}}).front().values;
      if (!get_world().is_root()) continue;
      CHECK((i == 0 || results[i].tokens != results[0].tokens));
      for (std::size_t next = 0; next < completion.size(); ++next) {
        const auto row = std::span(logits).subspan((prompt.size() + next - 1) * kTinyVocabSize, kTinyVocabSize);
        CHECK(completion[next] == find_penalized_argmax(row, settings[i], prompt, completion.first(next)));
      }
    }
  }
}

DEVICE_TEST("a step grows to hold as many records as a sequence has", "[ranks]") {
  constexpr Token kVocabularySize = 5000;
  const TinyModel files("llama/plain");
  files.patch_config(fmt::format(R"({{"vocab_size": {}}})", kVocabularySize));
  const LoadedModel model(get_world(), files.get_directory(), read_model_spec(files.get_directory()),
                          {{.device = device, .thread_count = 1}, DType::f32, true});
  SamplingParams only_last;
  for (Token token = 0; token + 1 < kVocabularySize; ++token) {
    only_last.biases.emplace_back(token, -SamplingParams::kMaxBias);
  }
  const Request baseline{{1, 2}, GenerateTask{6}};
  Engine engine(model, {.context_length = 9, .max_sequence_length = 9}, make_policy(model));
  const std::vector<RequestResult> results =
      run_requests(engine, {baseline, {{1, 2}, GenerateTask{6, only_last}}, baseline});
  if (!get_world().is_root()) return;
  CHECK(results[1].tokens == std::vector<Token>(6, kVocabularySize - 1));
  CHECK(results[2].tokens == results[0].tokens);
}

DEVICE_TEST("the logprobs of a prompt and its completion are the log-softmax of their logits", "[ranks]") {
  const TinyModel files("llama/plain");
  const LoadedModel model = load_model(files, device);
  Engine engine(model,
                {.context_length = 99, .max_running_sequences = 3, .max_sequence_length = 99, .needs_all_logits = true},
                make_policy(model));
  Random random(4);
  std::vector<Token> text = make_random_tokens(random, 70);
  const GenerateTask with_prompt_logprobs{.max_tokens = 9, .sampling = {2}, .logprobs = LogprobsOptions{5, true}};
  const GenerateTask baseline{.max_tokens = 9, .sampling = {2}, .logprobs = LogprobsOptions{}};
  const std::vector<RequestResult> results =
      run_requests(engine, {{text, with_prompt_logprobs}, {text, baseline}, {{1}, GenerateTask{9}}});
  text.insert(text.end(), results[0].tokens.begin(), results[0].tokens.end());
  const std::vector<float> logits = run_requests(engine, {{text, LogitsTask{}}}).front().values;
  if (!get_world().is_root()) return;

  REQUIRE(results[0].logprobs.size() == 78);
  REQUIRE(results[1].logprobs.size() == 9);
  for (Index position = 0; const Logprobs& logprobs : results[0].logprobs) {
    const auto row = std::span(logits).subspan(position++ * kTinyVocabSize, kTinyVocabSize);
    double exp_sum = 0;
    for (const double logit : row) exp_sum += std::exp(logit);
    const auto is_near = [&](double value, float logit) { return std::abs(value - logit + std::log(exp_sum)) < 1e-4; };
    CHECK(is_near(logprobs.logprob, row[text[position]]));
    if (position >= 70) CHECK(is_near(results[1].logprobs[position - 70].logprob, row[text[position]]));

    std::vector<float> sorted_logits(row.begin(), row.end());
    std::ranges::sort(sorted_logits, std::greater{});
    REQUIRE(logprobs.top_logprobs.size() == 5);
    for (auto next = sorted_logits.begin(); const auto& [token, logprob] : logprobs.top_logprobs) {
      CHECK((is_near(logprob, row[token]) && is_near(logprob, *next++)));
    }
  }
}

TEST_CASE("an online engine limits its context to its cache, and resumes after idling", "[ranks][cpu]") {
  const TinyModel files("llama/plain");
  const LoadedModel model = load_model(files, Device::cpu);
  const Index memory = 3 * model.get_spec().get_page_bytes(get_world().get_shard(), DType::f32);
  Engine engine(model, {.context_length = 1000, .max_sequence_length = 1000, .kv_memory = memory, .is_online = true});
  CHECK(engine.get_limits().context_length == 3 * kPageTokens);
  Index tokens = 0;
  engine.run([&] {
    engine.run_idle(
        [&] { engine.submit_request({{1}, GenerateTask{.max_tokens = 999, .on_token = [&](auto...) { ++tokens; }}}); });
  });
  CHECK(tokens == (get_world().is_root() ? 3 * kPageTokens : 0));
}

TEST_CASE("a request that is longer than max_sequence_length is rejected") {
  const TinyModel files("llama/plain");
  const LoadedModel model = load_model(files, Device::cpu);
  Engine engine(model, {.context_length = 64, .max_sequence_length = 10});
  CHECK_NOTHROW(run_requests(engine, {{{1}, GenerateTask{10}}}));
  CHECK_THROWS_WITH(run_requests(engine, {{{1}, GenerateTask{11}}}), ContainsSubstring("11 positions"));
}

TEST_CASE("graph replay equals eager launches, bit for bit", "[cuda]") {
  const Device device = require_gpu();
  Random random(2);
  std::vector<Request> requests;
  for (int i = 0; i < 11; ++i) {  // They end one by one, so the batch passes through each padded size.
    const SamplingParams sampling{i % 2 == 0 ? 0 : 1.0F, i % 3 * 10, i < 6 ? 1 : 0.9F, random(), 0,
                                  i % 4 == 0 ? 1.2F : 1};
    requests.push_back({make_random_tokens(random, 20 + i), GenerateTask{70 - 5 * i, sampling}});
  }
  requests.push_back({make_random_tokens(random, 40), LogitsTask{}, 1});
  requests.push_back({make_random_tokens(random, 30), PromptLogprobsTask{}, 1});
  for (const char* name : {"llama/dynamic-v5", "phi3/longrope-v4", "gpt2/plain"}) {
    for (const DType type : kDTypes) {
      const TinyModel files(name);
      const LoadedModel model = load_model(files, device, type);
      const auto results = [&](bool use_cuda_graphs) {
        Engine engine(model, {.context_length = 80,
                              .max_running_sequences = 13,
                              .max_sequence_length = 80,
                              .needs_all_logits = true,
                              .use_cuda_graphs = use_cuda_graphs});
        return run_requests(engine, requests);
      };
      const std::vector<RequestResult> eager = results(false);
      const std::vector<RequestResult> replayed = results(true);
      for (std::size_t i = 0; i < requests.size(); ++i) {
        CAPTURE(name, get_dtype_name(type), i);
        CHECK(replayed[i].tokens == eager[i].tokens);
        CHECK((replayed[i].values == eager[i].values));
      }
    }
  }
}

TEST_CASE("an error in the root's callback is thrown on every rank", "[ranks][cpu]") {
  const TinyModel files("llama/plain");
  const LoadedModel model = load_model(files, Device::cpu);
  Engine engine(model, {.context_length = 64, .max_sequence_length = 64});
  const auto throw_error = [](Token /*token*/, FinishReason /*finish*/) { fail("the disk is full"); };
  CHECK_THROWS_WITH(
      engine.run([&] { engine.submit_request({{1}, GenerateTask{.max_tokens = 9, .on_token = throw_error}}); }),
      "the disk is full");
}

TEST_CASE("rank 1 throws during decode", "[.][fault-injection]") {
  const TinyModel files("llama/plain");
  const LoadedModel model = load_model(files, Device::cpu);
  Engine engine(model, {.context_length = 64, .max_sequence_length = 64});
  if (get_world().get_shard().rank == 1) reductions_until_failure = 50;
  run_requests(engine, {{{1}, GenerateTask{40}}});
}

TEST_CASE("a rank that throws mid-run ends the job, and reports the error") {
  const CommandResult result = run_process(make_mpirun_command(3) + make_self_command("[fault-injection]"));
  CHECK(result.status != 0);
  CHECK_THAT(result.errors, ContainsSubstring("rankwise: error: rank 1: injected device error"));
}

TEST_CASE("the engine's tests pass under mpirun") {
  for (const int rank_count : {2, 3, 4}) run_on_ranks(Device::cpu, rank_count);
}

}  // namespace
}  // namespace rankwise::testing
