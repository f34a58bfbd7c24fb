#include <catch2/catch_test_macros.hpp>
#include <numeric>
#include <ranges>

#include "engine/tiny_engine.hpp"

namespace rankwise::testing {
namespace {

/// A constraint that depends on every earlier token: the sum of the ids stays a multiple of 7 plus the length.
bool is_allowed_by_checksum(std::span<const Token> completion, Token token) {
  return std::accumulate(completion.begin(), completion.end(), token) % 7 == std::ssize(completion) % 7;
}

void fill_checksum_masks(std::span<const Token> completion, std::span<const Token> draft,
                         std::span<std::uint32_t> masks) {
  std::vector tokens(std::from_range, completion);
  tokens.append_range(draft);
  for (std::size_t row = 0; row <= draft.size(); ++row) {
    for (Token token = 0; token < kTinyVocabSize; ++token) {
      if (is_allowed_by_checksum(std::span(tokens).first(completion.size() + row), token)) continue;
      masks[row * get_mask_word_count(kTinyVocabSize) + token / 32] &= ~(1U << token % 32);
    }
  }
}

DEVICE_TEST("masked sequences obey their masks, in any batch and with drafts", "[ranks]") {
  const TinyModel files("llama/plain");
  const LoadedModel model = load_exact_model(files, device);
  Random random(1);
  std::vector<Request> requests;
  for (const SamplingParams& sampling :
       {SamplingParams{}, SamplingParams{.temperature = 2, .seed = 1},
        SamplingParams{.temperature = 1, .top_k = 40, .top_p = 0.9F, .seed = 2, .frequency_penalty = 1},
        SamplingParams{.temperature = 1, .seed = 3}}) {
    GenerateTask task{.max_tokens = 12, .sampling = sampling, .logprobs = LogprobsOptions{2, requests.size() == 1}};
    if (requests.size() < 3) task.fill_masks = fill_checksum_masks;
    requests.push_back({make_random_tokens(random, 5), task});
  }
  EngineConfig config{.context_length = 20, .max_sequence_length = 20, .needs_all_logits = true};
  Engine serial_engine(model, config);
  const std::vector<RequestResult> expected = run_requests(serial_engine, requests);

  config.max_running_sequences = 3;
  config.draft_length = 3;
  const DraftModel draft_model(model, files.get_directory(), model.get_spec(), {}, DraftPlacement::sharded);
  for (const Speculation speculation : {Speculation::model, Speculation::off, Speculation::lookup}) {
    config.speculation = speculation;
    for (const auto [request, result] : std::views::zip(requests, expected)) {
      if (speculation == Speculation::model) break;
      // Two correct tokens, and one that may violate the mask.
      std::get<GenerateTask>(request.task).drafter = [&result](std::span<const Token> tokens, DraftBudget /*budget*/) {
        std::vector draft(std::from_range, result.tokens | std::views::drop(tokens.size() - 5) | std::views::take(2));
        draft.push_back(9);
        return draft;
      };
    }
    Engine engine(model, config, make_policy(model), speculation == Speculation::model ? &draft_model : nullptr);
    const std::vector<RequestResult> results = run_requests(engine, requests);
    if (!get_world().is_root()) continue;
    CHECK((engine.get_stats().accepted_token_count > 0) == (speculation != Speculation::off));
    for (const auto [index, result] : std::views::enumerate(results)) {
      CHECK(result.tokens == expected[index].tokens);
      CHECK(flatten_logprobs(result) == flatten_logprobs(expected[index]));
      const auto obeys_mask = [&](Index i) {
        return is_allowed_by_checksum(std::span(result.tokens).first(i), result.tokens.at(i));
      };
      CHECK(std::ranges::all_of(std::views::iota(0, 12), obeys_mask) == (index < 3));
    }
  }
}

}  // namespace
}  // namespace rankwise::testing
