#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <utility>

#include "engine/fake_device.hpp"
#include "support/host_matrix.hpp"

namespace rankwise::testing {
namespace {

constexpr Index kShortRopeLength = 70;

RopeTables make_static_rope() { return RopeTables(std::array{Rope{.frequencies = {1, 1}}}); }
RopeTables make_long_rope() {
  return RopeTables(
      std::array{Rope{.frequencies = {1, 1}, .original_length = kShortRopeLength, .long_frequencies = {2, 2}}});
}
RopeTables make_dynamic_rope() {
  return RopeTables(std::array{Rope{.frequencies = {1, 1}, .original_length = kShortRopeLength}});
}

struct TestRequest {
  std::vector<Token> prompt;
  GenerateTask task;
  std::size_t cancel_after = 0;  ///< This many tokens, if any.
  std::vector<Token> completion;
  FinishReason finish = FinishReason::none;
  std::stop_source stop;
  bool failed = false;
  std::string cache_namespace;
  std::shared_ptr<RequestStats> stats = std::make_shared<RequestStats>();
};

std::vector<Token> make_random_tokens(Random& random, Index count) {
  std::vector<Token> tokens(count);
  for (Token& token : tokens) token = static_cast<Token>(sample_uniform_index(random, kNanToken));
  return tokens;
}

/// A scheduler on a fake device. With `async_scheduling`, each step is scheduled before the previous step's results
/// arrive.
struct SchedulerFixture {
  EngineLimits limits;
  RopeTables rope;
  bool async_scheduling = false;
  FakeDevice device{limits};
  Scheduler scheduler{limits, rope, kFakeVocabularySize, async_scheduling};

  /// Submits a request before each step, and checks what each one gets.
  void run_requests(std::vector<TestRequest> requests) {
    std::optional<StepResults> in_flight;
    auto next = requests.begin();
    for (bool busy = true; busy || next != requests.end();) {
      if (next != requests.end()) submit(*next++);
      std::optional<Step> step = scheduler.schedule_step();
      std::optional<StepResults> results = step ? std::optional(device.run_step(*step)) : std::nullopt;
      if (async_scheduling) std::swap(results, in_flight);
      if (results) scheduler.process_results(*results);
      busy = step || results;
    }
    const SchedulerStats stats = scheduler.get_stats();
    REQUIRE(stats.used_page_count + stats.running_count + stats.waiting_count == 0);
    for (const TestRequest& request : requests) check_result(request);
  }

  void submit(TestRequest& request) {
    request.task.on_token = [&request](Token token, FinishReason finish) {
      REQUIRE(std::exchange(request.finish, finish) == FinishReason::none);
      request.completion.push_back(token);
      if (request.completion.size() == request.cancel_after) request.stop.request_stop();
    };
    scheduler.submit_request(
        {.prompt = request.prompt,
         .task = request.task,
         .cancellation = request.stop.get_token(),
         .on_error = [&request](auto /*message*/) { REQUIRE(!std::exchange(request.failed, true)); },
         .cache_namespace = request.cache_namespace,
         .stats = request.stats});
  }

  void check_result(const TestRequest& request) const {
    REQUIRE(request.failed == (std::ranges::count(request.prompt, kNanToken) > 0));
    if (request.failed) return;
    std::vector<Token> expected = compute_reference_completion(request.prompt, request.task, limits, rope);
    FinishReason finish = std::ranges::count(request.task.stop_tokens, expected.back()) > 0 ? FinishReason::stop_token
                                                                                            : FinishReason::length;
    if (request.cancel_after > 0 && request.cancel_after < expected.size()) {
      expected.resize(request.cancel_after);
      finish = FinishReason::none;
    }
    REQUIRE(request.completion == expected);
    REQUIRE(request.finish == finish);
  }
};

/// Returns one to three groups, each of which may be followed by one that expires.
KvCacheGroups make_random_groups(Random& random) {
  KvCacheGroups groups{.specs = {}};
  const Index expiry_position = sample_uniform_index(random, 5) == 0 ? 1 + sample_uniform_index(random, 200) : 0;
  for (Index count = 1 + sample_uniform_index(random, 3); count > 0; --count) {
    KvCacheSpec spec{.is_recurrent = sample_uniform_index(random, 12) == 0};
    if (!spec.is_recurrent && sample_uniform_index(random, 3) == 0) spec.window = 2 + sample_uniform_index(random, 90);
    groups.specs.push_back(spec);
    if (!spec.is_recurrent && expiry_position > 0) groups.specs.push_back({spec.window, false, expiry_position});
  }
  return groups;
}

EngineLimits make_random_limits(Random& random) {
  const Index sequence_count = 1 + sample_uniform_index(random, 11);
  EngineLimits limits{
      .context_length = 260,
      .max_row_count = 1 + sample_uniform_index(random, sample_uniform_index(random, 2) == 0 ? 20 : 300),
      .max_output_count = sequence_count + sample_uniform_index(random, 20),
      .max_running_sequences = sequence_count,
      .cache_groups = make_random_groups(random),
      .enable_prefix_caching = sample_uniform_index(random, 3) > 0};
  KvCacheGroups& groups = limits.cache_groups;
  if (!groups.has_recurrent_state() && sample_uniform_index(random, 4) == 0) {
    groups.is_split = true;
    groups.class_run_length = 1 + sample_uniform_index(random, 2);
  }
  if (sample_uniform_index(random, 3) == 0) {
    const Index state_page_count = round_up(1 + sample_uniform_index(random, 4), groups.get_page_multiple());
    groups.specs.insert(groups.specs.begin(), {.is_recurrent = true, .state_page_count = state_page_count});
    groups.has_congruent_pages = groups.class_run_length == 1;
  }
  const Index spare_count = sample_uniform_index(random, 8 * groups.size() + 4 * groups.get_state_page_count());
  limits.page_count =
      round_up(limits.get_peak_page_count(limits.context_length) + spare_count, groups.get_page_multiple());
  return limits;
}

/// Returns a drafter that knows the request's completion. It replaces a token by `wrong_token` with probability
/// `error_percent`, and continues past the completion's end.
Drafter make_oracle_drafter(const TestRequest& request, const SchedulerFixture& fixture, Index error_percent,
                            Token wrong_token = 0) {
  return [=, random = Random(request.prompt.size()), prompt_length = std::ssize(request.prompt),
          completion = compute_reference_completion(request.prompt, request.task, fixture.limits, fixture.rope)](
             std::span<const Token> tokens, DraftBudget budget) mutable {
    std::vector<Token> draft(budget.max_length, wrong_token);
    for (Index index = std::ssize(tokens) - prompt_length; Token& token : draft) {
      if (index < std::ssize(completion) && sample_uniform_index(random, 100) >= error_percent) {
        token = completion[index];
      }
      ++index;
    }
    return draft;
  };
}

/// Prompts consist of two kinds of page, so that many share a prefix, and equal pages follow different prefixes.
TestRequest make_random_request(Random& random, const EngineLimits& limits) {
  TestRequest request{.task = {.max_tokens = 1 + sample_uniform_index(random, 150), .stop_tokens = {3}}};
  for (Index block = 0; block < 5; ++block) {
    request.prompt.insert(request.prompt.end(), kPageTokens, sample_uniform_index(random, 4) / 3);
  }
  request.prompt.resize(sample_uniform_index(random, 3) == 0 ? kShortRopeLength - sample_uniform_index(random, 10)
                                                             : 1 + sample_uniform_index(random, limits.context_length));
  if (sample_uniform_index(random, 2) == 0) {  // A short prompt with a long completion outgrows its admission headroom.
    request.prompt.resize(1 + sample_uniform_index(random, 60));
    request.task = {.max_tokens = 100 + sample_uniform_index(random, 100)};
  }
  if (sample_uniform_index(random, 2) == 0) {
    request.prompt.back() = static_cast<Token>(sample_uniform_index(random, kNanToken));
  }
  if (sample_uniform_index(random, 30) == 0) {
    request.prompt[sample_uniform_index(random, std::ssize(request.prompt))] = kNanToken;
  }
  if (sample_uniform_index(random, 5) == 0) request.cancel_after = 1 + sample_uniform_index(random, 20);
  return request;
}

TEST_CASE("with any limits, each request matches the uncached reference, and every page is released") {
  const bool async_scheduling = GENERATE(false, true);
  const bool speculates = GENERATE(false, true);
  Random random(1);
  SchedulerStats total;
  for (int trial = 0; trial < 300; ++trial) {
    CAPTURE(async_scheduling, speculates, trial);
    EngineLimits limits = make_random_limits(random);
    if (speculates && limits.cache_groups.supports_rollback()) {
      limits.max_draft_length = 1 + sample_uniform_index(random, 6);
    }
    SchedulerFixture fixture{limits, std::array{make_static_rope(), make_long_rope(), make_dynamic_rope()}[trial % 3],
                             async_scheduling};
    std::vector<TestRequest> requests(1 + sample_uniform_index(random, 16));
    for (TestRequest& request : requests) {
      request = make_random_request(random, limits);
      if (!speculates || sample_uniform_index(random, 3) == 0) continue;
      const Token wrong_token = sample_uniform_index(random, 10) == 0 ? kNanToken : 0;
      request.task.drafter = make_oracle_drafter(request, fixture, sample_uniform_index(random, 50), wrong_token);
    }
    fixture.run_requests(requests);
    const SchedulerStats stats = fixture.scheduler.get_stats();
    total.preemption_count += stats.preemption_count;
    total.reused_token_count += stats.reused_token_count;
    total.drafted_token_count += stats.drafted_token_count;
    total.accepted_token_count += stats.accepted_token_count;
  }
  CHECK(total.preemption_count > 50);
  CHECK(total.reused_token_count > 50 * kPageTokens);
  CHECK((total.accepted_token_count > 1000) == speculates);
  CHECK((total.drafted_token_count > total.accepted_token_count + 1000) == speculates);
}

TEST_CASE("a step commits its accepted draft tokens, and releases the pages of the rejected ones") {
  SchedulerFixture fixture{{.context_length = 200,
                            .max_row_count = 200,
                            .max_output_count = 8,
                            .max_running_sequences = 1,
                            .page_count = 4,
                            .enable_prefix_caching = true,
                            .max_draft_length = 7},
                           make_static_rope()};
  const auto [error_percent, token_count, page_count] =
      GENERATE(table<Index, std::size_t, Index>({{0, 9, 2}, {100, 2, 1}}));
  TestRequest request{std::vector<Token>(kPageTokens - 2, 1), {.max_tokens = 20}};
  request.task.drafter = make_oracle_drafter(request, fixture, error_percent, kNanToken - 1);
  fixture.submit(request);
  for (const Index used_page_count : {1, 2}) {  // The prompt, then a draft that crosses the end of its page.
    Step step = fixture.scheduler.schedule_step().value_or(Step{});
    CHECK(fixture.scheduler.get_stats().used_page_count == used_page_count);
    fixture.scheduler.process_results(fixture.device.run_step(step));
  }
  CHECK(request.completion.size() == token_count);
  CHECK(fixture.scheduler.get_stats().used_page_count == page_count);

  // Only a page that committed rows have filled enters the prefix cache.
  request.stop.request_stop();
  CHECK(!fixture.scheduler.schedule_step());
  CHECK(fixture.scheduler.get_stats().evictable_page_count == page_count - 1);
}

TEST_CASE("correct drafts divide the step count, also with asynchronous scheduling") {
  SchedulerFixture fixture{{.context_length = 200,
                            .max_row_count = 200,
                            .max_output_count = 5,
                            .max_running_sequences = 1,
                            .page_count = 4,
                            .max_draft_length = 4},
                           make_static_rope(),
                           GENERATE(false, true)};
  TestRequest request{{1, 2, 3}, {.max_tokens = 101}};
  request.task.drafter = make_oracle_drafter(request, fixture, 0);
  fixture.run_requests({request});
  CHECK(fixture.device.step_count == 1 + 100 / 5);
  CHECK(request.stats->step_count == 1 + 100 / 5);
  CHECK(request.stats->accepted_token_count == 80);
}

TEST_CASE("longrope recomputes a sequence while the token that exceeds the short length is in flight") {
  SchedulerFixture fixture{
      {.context_length = 128, .max_row_count = 128, .max_output_count = 1, .max_running_sequences = 1, .page_count = 2},
      make_long_rope(),
      true};
  fixture.run_requests({{std::vector<Token>(kShortRopeLength - 2, 7), {.max_tokens = 6}}});
  CHECK(fixture.device.prefill_placeholder_count == 1);
}

TEST_CASE("sequences far longer than the cache run in the pages that their cache spec requires") {
  const bool async_scheduling = GENERATE(false, true);
  const auto [specs, page_count] =
      GENERATE(table<std::vector<KvCacheSpec>, Index>({{{{.window = 100}}, 8},
                                                       {{{.is_recurrent = true}}, 2},
                                                       {{{.window = 100}, {.window = 100, .expiry_position = 300}}, 16},
                                                       {{{.window = 100}, {.is_recurrent = true}, {}}, 8 + 2 + 33}}));
  SchedulerFixture fixture{{2000, 50, 2, 2, page_count, {specs}}, make_long_rope(), async_scheduling};
  Random random(2);
  fixture.run_requests({{{1}, {.max_tokens = 500}}, {make_random_tokens(random, 1500), {.max_tokens = 100}}});
  CHECK(fixture.scheduler.get_stats().preemption_count == 0);
}

TEST_CASE("the pages of an expired table become available to other sequences") {
  SchedulerFixture fixture{{256, 256, 2, 2, 7, {.specs = {{}, {.expiry_position = 128}}}}, make_static_rope()};
  TestRequest request{std::vector<Token>(129, 1), {.max_tokens = 9}};
  TestRequest other = request;
  fixture.submit(request);
  fixture.submit(other);
  for (const Index used : {4, 7, 6}) {
    Step step = fixture.scheduler.schedule_step().value_or(Step{});
    CHECK(fixture.scheduler.get_stats().used_page_count == used);
    fixture.scheduler.process_results(fixture.device.run_step(step));
  }
}

TEST_CASE("a turn of a conversation computes only what follows the full pages of the turn before") {
  SchedulerFixture fixture{{.context_length = 1000,
                            .max_row_count = 100,
                            .max_output_count = 1,
                            .max_running_sequences = 1,
                            .page_count = 16,
                            .cache_groups = GENERATE(KvCacheGroups{}, KvCacheGroups{.specs = {{.window = 9}, {}}}),
                            .enable_prefix_caching = true},
                           make_static_rope(),
                           GENERATE(false, true)};
  Random random(3);
  std::vector<Token> text = make_random_tokens(random, 100);
  const GenerateTask task{.max_tokens = 100};
  fixture.run_requests({{text, task}});
  for (const Token token : compute_reference_completion(text, task, fixture.limits, make_static_rope())) {
    text.push_back(token);
  }
  fixture.device.computed_row_count = 0;
  const TestRequest next_turn{text, {.max_tokens = 1}};
  fixture.run_requests({next_turn});
  CHECK(next_turn.stats->cached_token_count == 3 * kPageTokens);
  CHECK(fixture.device.computed_row_count == 200 - 3 * kPageTokens);
}

TEST_CASE("a hybrid's prompt continues from the last snapshot within its cached prefix") {
  SchedulerFixture fixture{{.context_length = 3000,
                            .max_row_count = 500,
                            .max_output_count = 1,
                            .max_running_sequences = 1,
                            .page_count = 400,
                            .cache_groups = {.specs = {{.is_recurrent = true, .state_page_count = 5}, {}}},
                            .enable_prefix_caching = true},
                           make_static_rope(),
                           GENERATE(false, true)};
  Random random(4);
  const std::vector<Token> text = make_random_tokens(random, 2100);
  const auto count_cached_tokens = [&](Index shared_length) {
    TestRequest request{{text.begin(), text.begin() + shared_length}, {.max_tokens = 3}};
    request.prompt.append_range(make_random_tokens(random, 10));
    fixture.run_requests({request});
    return request.stats->cached_token_count;
  };
  CHECK(count_cached_tokens(2100) == 0);
  CHECK(fixture.device.step_count == 5 + 2);  // Snapshots do not divide a chunk.
  CHECK(count_cached_tokens(2100) == 2048);
  CHECK(count_cached_tokens(2000) == 1984);
  // The first prompt that leaves the text far from its end creates a snapshot there for the next.
  CHECK(count_cached_tokens(1020) == 0);
  CHECK(count_cached_tokens(1000) == 960);
}

TEST_CASE("the least recently used prefix is evicted first, from its end") {
  SchedulerFixture fixture{{.context_length = 200,
                            .max_row_count = 200,
                            .max_output_count = 1,
                            .max_running_sequences = 1,
                            .page_count = 6,
                            .enable_prefix_caching = true},
                           make_static_rope()};
  const auto count_reused_pages = [&](Token token) {
    const Index before = fixture.scheduler.get_stats().reused_token_count;
    fixture.run_requests({{std::vector<Token>(2 * kPageTokens + 1, token), {}}});
    return (fixture.scheduler.get_stats().reused_token_count - before) / kPageTokens;
  };
  CHECK(count_reused_pages(1) + count_reused_pages(2) == 0);
  CHECK(count_reused_pages(1) == 2);
  CHECK(count_reused_pages(3) == 0);
  CHECK(count_reused_pages(1) == 2);
  CHECK(count_reused_pages(2) == 1);
}

TEST_CASE("requests share prefix-cache pages only within one cache namespace") {
  SchedulerFixture fixture{{.context_length = 200,
                            .max_row_count = 200,
                            .max_output_count = 2,
                            .max_running_sequences = 2,
                            .page_count = 16,
                            .enable_prefix_caching = true},
                           make_static_rope(),
                           GENERATE(false, true)};
  const auto count_reused_pages = [&](const std::string& cache_namespace) {
    const Index before = fixture.scheduler.get_stats().reused_token_count;
    fixture.run_requests({{.prompt = std::vector<Token>(2 * kPageTokens + 1, 1), .cache_namespace = cache_namespace}});
    return (fixture.scheduler.get_stats().reused_token_count - before) / kPageTokens;
  };
  const std::array<std::string, 4> namespaces{"alice", "", "bob", std::string("alice\0", 6)};
  for (const std::string& cache_namespace : namespaces) CHECK(count_reused_pages(cache_namespace) == 0);
  CHECK(fixture.scheduler.get_stats().evictable_page_count == 8);
  for (const std::string& cache_namespace : namespaces) CHECK(count_reused_pages(cache_namespace) == 2);
}

TEST_CASE("requests that may each fill the cache run concurrently while they are short") {
  SchedulerFixture fixture{
      {.context_length = 512, .max_row_count = 8, .max_output_count = 4, .max_running_sequences = 4, .page_count = 8},
      make_static_rope()};
  std::vector<TestRequest> requests(4, {{1}, {.max_tokens = 512}});
  for (TestRequest& request : requests) fixture.submit(request);
  CHECK(fixture.scheduler.schedule_step().value_or(Step{}).shape.decode_count == 4);
}

TEST_CASE("a long prompt does not delay a running completion") {
  Scheduler scheduler(
      {.context_length = 100, .max_row_count = 8, .max_output_count = 2, .max_running_sequences = 2, .page_count = 4},
      {}, 2, false);
  scheduler.submit_request(
      {{1}, GenerateTask{.max_tokens = 9, .on_token = [](Token /*token*/, FinishReason /*finish*/) {}}});
  scheduler.submit_request({std::vector<Token>(90, 1), GenerateTask{}});
  for (int step = 0; step < 9; ++step) {
    CHECK(scheduler.schedule_step().value_or(Step{}).shape == StepShape{8, 2, 1, 1, {.needs_sampling = true}});
    scheduler.process_results({{pack_argmax(0, 1)}});
  }
}

TEST_CASE("a short prompt does not wait for an earlier long one") {
  Scheduler scheduler(
      {.context_length = 100, .max_row_count = 8, .max_output_count = 2, .max_running_sequences = 2, .page_count = 4},
      {}, 2, false);
  int token_count = 0;
  scheduler.submit_request({std::vector<Token>(90, 1), GenerateTask{}});
  scheduler.submit_request(
      {{1, 1, 1}, GenerateTask{.on_token = [&](Token /*token*/, FinishReason /*finish*/) { ++token_count; }}});
  CHECK(scheduler.schedule_step().value_or(Step{}).shape == StepShape{8, 2, 0, 1, {.needs_sampling = true}});
  scheduler.process_results({{pack_argmax(0, 1)}});
  CHECK(token_count == 1);
}

TEST_CASE("a request with NaN logits fails without preempting others or evicting their prefixes") {
  SchedulerFixture fixture{{.context_length = 400,
                            .max_row_count = 400,
                            .max_output_count = 4,
                            .max_running_sequences = 4,
                            .page_count = 32,
                            .enable_prefix_caching = true},
                           make_static_rope(),
                           GENERATE(false, true)};
  const std::vector<Token> shared_prompt(2 * kPageTokens + 1, 1);
  fixture.run_requests({{shared_prompt, {}}});
  std::vector<Token> nan_prompt(3 * kPageTokens + 1, 2);
  const bool reuses_prefix = GENERATE(false, true);
  if (reuses_prefix) std::ranges::copy(shared_prompt, nan_prompt.begin());
  nan_prompt.back() = kNanToken;

  // The third request is allocated the failed request's pages, with asynchronous scheduling before its NaN is known.
  fixture.device.computed_row_count = 0;
  fixture.run_requests({{{3}, {.max_tokens = 50}}, {nan_prompt, {}}, {{4}, {.max_tokens = 50}}});
  const Index nan_row_count = std::ssize(nan_prompt) + (reuses_prefix ? kPageTokens + 1 : 0);
  CHECK(fixture.device.computed_row_count == 50 + nan_row_count + 50);
  CHECK(fixture.scheduler.get_stats().preemption_count == 0);
  CHECK(fixture.scheduler.get_stats().evictable_page_count == 2);

  fixture.device.computed_row_count = 0;
  fixture.run_requests({{shared_prompt, {}}});
  CHECK(fixture.device.computed_row_count == 1);
}

TEST_CASE("a cached page that holds a cancelled request's NaN does not fail a later request, and is replaced") {
  SchedulerFixture fixture{{.context_length = 200,
                            .max_row_count = 200,
                            .max_output_count = 1,
                            .max_running_sequences = 1,
                            .page_count = 8,
                            .enable_prefix_caching = true},
                           make_static_rope()};
  const std::vector<Token> prompt(kPageTokens + 1, 1);
  TestRequest cancelled{prompt};
  cancelled.prompt.back() = kNanToken;
  fixture.submit(cancelled);
  Step step = fixture.scheduler.schedule_step().value_or(Step{});
  cancelled.stop.request_stop();
  fixture.scheduler.process_results(fixture.device.run_step(step));
  REQUIRE(fixture.scheduler.get_stats().evictable_page_count == 1);

  // The first request reuses the page and is recomputed, the second caches a new page, and the third reuses that.
  for (const Index expected_row_count : {1 + kPageTokens + 1, kPageTokens + 1, 1}) {
    fixture.device.computed_row_count = 0;
    fixture.run_requests({{prompt, {}}});
    CHECK(fixture.device.computed_row_count == expected_row_count);
  }
}

TEST_CASE("a request that can never fit, and logits that are not finite, are errors") {
  using Catch::Matchers::ContainsSubstring;
  Scheduler scheduler(
      {.context_length = 100, .max_row_count = 8, .max_output_count = 1, .max_running_sequences = 1, .page_count = 1},
      {}, 2, false);
  CHECK_THROWS_WITH(scheduler.submit_request({{1}, GenerateTask{.max_tokens = 65}}), ContainsSubstring("does not fit"));
  scheduler.submit_request(GENERATE(Request{{1}, GenerateTask{.max_tokens = 64}}, Request{{1}, LogitsTask{}}));
  REQUIRE(scheduler.schedule_step());
  const float logit = GENERATE(NAN, INFINITY, -INFINITY);
  CHECK_THROWS_WITH(scheduler.process_results({{pack_argmax(logit, 1)}, {}, {{0, logit}}}),
                    ContainsSubstring("logits contain NaN or infinity at position 0"));
}

}  // namespace
}  // namespace rankwise::testing
