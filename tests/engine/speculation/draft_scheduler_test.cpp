#include <catch2/generators/catch_generators.hpp>
#include <ranges>
#include <utility>

#include "engine/fake_device.hpp"
#include "support/host_matrix.hpp"

namespace rankwise::testing {
namespace {

constexpr Index kDraftTestContextLength = 300;

EngineLimits make_ample_limits(Index sequence_count, KvCacheGroups groups = {}) {
  EngineLimits limits = make_limits(sequence_count, kDraftTestContextLength, {4096, 256}, std::move(groups));
  limits.max_output_count = 256;
  limits.max_draft_length = kMaxDraftLength;
  limits.enable_prefix_caching = true;
  return limits;
}

/// A target model and a draft model on fake devices. With equal cache groups they compute the same tokens, except that
/// the draft model is wrong at the positions that are multiples of `error_period`.
struct DraftFixture {
  EngineLimits limits;
  EngineLimits draft_limits;
  Index error_period = kDraftTestContextLength + 1;
  bool async_scheduling = false;

  RopeTables rope{std::array{Rope{.frequencies = {1, 1}}}};
  FakeDevice device{limits};
  FakeDevice draft_device{draft_limits};
  std::vector<PackedArgmax> draft_samples;
  std::optional<StepResults> draft_in_flight;
  const DraftScheduler* draft_scheduler = nullptr;
  Scheduler scheduler{limits, rope, kFakeVocabularySize, async_scheduling, make_draft_scheduler()};

  std::unique_ptr<DraftScheduler> make_draft_scheduler() {
    auto result = std::make_unique<DraftScheduler>(draft_limits, rope, kFakeVocabularySize, async_scheduling,
                                                   std::bind_front(&DraftFixture::execute_draft_step, this));
    draft_scheduler = result.get();
    return result;
  }

  std::optional<StepResults> execute_draft_step(std::optional<Step> step) {
    std::optional<StepResults> results;
    if (step) {
      const StepArrays arrays(step->buffer.data(), step->shape);
      for (Token& token : std::span(arrays.tokens, step->shape.row_count)) {
        if (token < 0) token = unpack_token(draft_samples.at(-1 - token));
      }
      results = draft_device.run_step(*step);
      for (const auto [output, sample] : std::views::enumerate(results->samples)) {
        if ((arrays.positions[arrays.output_rows[output]] + 1) % error_period != 0) continue;
        sample = pack_argmax(0, (unpack_token(sample) + 1) % kNanToken);
      }
      draft_samples = results->samples;
    }
    if (async_scheduling) std::swap(results, draft_in_flight);
    return results;
  }

  /// Runs the prompts as one batch, and checks their completions. Returns each one's step count.
  std::vector<Index> run_prompts(const std::vector<std::vector<Token>>& prompts, Index max_tokens) {
    std::vector<std::vector<Token>> completions(prompts.size());
    std::vector<std::shared_ptr<RequestStats>> stats;
    for (const auto [prompt, completion] : std::views::zip(prompts, completions)) {
      const auto on_token = [&completion](Token token, FinishReason /*finish*/) { completion.push_back(token); };
      scheduler.submit_request({.prompt = prompt,
                                .task = GenerateTask{.max_tokens = max_tokens, .on_token = on_token},
                                .stats = stats.emplace_back(std::make_shared<RequestStats>())});
    }
    std::optional<StepResults> in_flight;
    for (bool is_busy = true; is_busy;) {
      std::optional<Step> step = scheduler.schedule_step();
      std::optional<StepResults> results = step ? std::optional(device.run_step(*step)) : std::nullopt;
      if (async_scheduling) std::swap(results, in_flight);
      if (results) scheduler.process_results(*results);
      is_busy = step || results;
    }
    for (const auto [prompt, completion] : std::views::zip(prompts, completions)) {
      REQUIRE(completion == compute_reference_completion(prompt, {.max_tokens = max_tokens}, limits, rope));
    }
    REQUIRE(scheduler.get_stats().used_page_count + draft_scheduler->get_used_page_count() == 0);
    return {std::from_range, stats | std::views::transform([](const auto& each) { return each->step_count; })};
  }
};

/// Returns prompts of 1 to 140 tokens, which share their full pages.
std::vector<std::vector<Token>> make_shared_prefix_prompts(Random& random, Index count) {
  std::vector<std::vector<Token>> prompts(count);
  for (std::vector<Token>& prompt : prompts) {
    prompt.assign(sample_uniform_index(random, 140), 1);
    prompt.push_back(static_cast<Token>(sample_uniform_index(random, kNanToken)));
  }
  return prompts;
}

KvCacheGroups make_draft_test_groups(Random& random) {
  KvCacheGroups groups{.specs = std::vector<KvCacheSpec>(1 + sample_uniform_index(random, 2))};
  for (KvCacheSpec& spec : groups.specs) {
    if (sample_uniform_index(random, 2) == 0) spec.window = 2 + sample_uniform_index(random, 90);
  }
  return groups;
}

TEST_CASE("a draft model predicts correctly after every rollback, in batched steps") {
  constexpr Index kTokenCount = 100;
  const bool async_scheduling = GENERATE(false, true);
  Random random(1);
  for (int trial = 0; trial < 20; ++trial) {
    CAPTURE(async_scheduling, trial);
    EngineLimits limits = make_ample_limits(4, make_draft_test_groups(random));
    limits.max_draft_length = 1 + sample_uniform_index(random, kMaxDraftLength);
    DraftFixture fixture{limits, limits, 1 + sample_uniform_index(random, 20), async_scheduling};
    const auto prompts = make_shared_prefix_prompts(random, 4);
    for (const auto [prompt, step_count] : std::views::zip(prompts, fixture.run_prompts(prompts, kTokenCount))) {
      // A step ends at a wrong prediction, or after its draft. A prompt's last row drafts only if it is alone.
      const Index end = std::ssize(prompt) + kTokenCount;
      Index expected_count = prompt.size() == 1 ? 0 : 1;
      for (Index position = std::ssize(prompt) + expected_count; position < end; ++expected_count) {
        position = 1 + std::min(position + limits.max_draft_length, round_up(position, fixture.error_period));
      }
      CHECK(step_count == expected_count);
    }
    CHECK(fixture.draft_device.step_count <= fixture.device.step_count * limits.max_draft_length);
  }
}

TEST_CASE("with any limits of the draft model, completions are unchanged and every page is released") {
  const bool async_scheduling = GENERATE(false, true);
  Random random(2);
  SchedulerStats total;
  for (int trial = 0; trial < 40; ++trial) {
    CAPTURE(async_scheduling, trial);
    KvCacheGroups groups = make_draft_test_groups(random);
    if (trial % 4 == 0) {
      groups.specs.push_back(groups.specs.back());
      groups.specs.back().expiry_position = 1 + sample_uniform_index(random, 200);
    }
    EngineLimits limits = make_ample_limits(6, groups);
    limits.max_row_count = 6 + sample_uniform_index(random, 100);
    limits.page_count = limits.get_peak_page_count(kDraftTestContextLength) + sample_uniform_index(random, 12);
    limits.row_cost = trial % 2 == 0 ? 0 : 0.02;
    EngineLimits draft_limits = limits;
    draft_limits.max_row_count = 1 + sample_uniform_index(random, 100);
    draft_limits.max_sequence_length = 100 + sample_uniform_index(random, 200);
    draft_limits.page_count = sample_uniform_index(random, 2 * limits.page_count);
    DraftFixture fixture{limits, draft_limits, 1 + sample_uniform_index(random, 20), async_scheduling};
    fixture.run_prompts(make_shared_prefix_prompts(random, 8), 140);
    total.preemption_count += fixture.scheduler.get_stats().preemption_count;
    total.accepted_token_count += fixture.scheduler.get_stats().accepted_token_count;
  }
  CHECK(total.preemption_count > 10);
  CHECK(total.accepted_token_count > 10000);
}

TEST_CASE("the draft model reuses its own prefix cache") {
  DraftFixture fixture{make_ample_limits(1), make_ample_limits(1)};
  const std::vector<Token> prompt(2 * kPageTokens + 5, 1);
  fixture.run_prompts({prompt}, 10);
  const Index uncached_row_count = std::exchange(fixture.draft_device.computed_row_count, 0);
  fixture.run_prompts({prompt}, 10);
  CHECK(fixture.draft_device.computed_row_count == uncached_row_count - 2 * kPageTokens);
}

TEST_CASE("the draft model stops running if it is always wrong, and never runs in a large batch") {
  constexpr Index kTokenCount = 250;
  const bool async_scheduling = GENERATE(false, true);
  const auto count_draft_steps = [&](Index batch_size, Index error_period) {
    EngineLimits limits = make_ample_limits(batch_size);
    limits.row_cost = 0.12;
    DraftFixture fixture{limits, limits, error_period, async_scheduling};
    fixture.run_prompts(std::vector(batch_size, std::vector<Token>{1, 2, 3}), kTokenCount);
    return fixture.draft_device.step_count;
  };
  CHECK(count_draft_steps(1, 10) > kTokenCount / 2);
  CHECK(count_draft_steps(1, 1) < kTokenCount / 2);
  CHECK(count_draft_steps(32, 10) == 0);
}

}  // namespace
}  // namespace rankwise::testing
