// --kv-split sequence against the replicated cache, on sequences that span many pages.

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <random>

#include "engine/tiny_engine.hpp"
#include "models/variants.hpp"

namespace rankwise::testing {
namespace {

constexpr std::array kSplitModels{"llama/plain",     "qwen2/late-window", "falcon-mqa/plain", "variants/grouped/alibi",
                                  "variants/mla/v3", "gpt-oss/plain",     "gemma4/plain",     "qwen3.5/plain"};

ModelSpec read_spec(const TinyModel& files, bool splits_sequence) {
  ModelSpec spec = read_model_spec(files.get_directory());
  if (splits_sequence) enable_sequence_split(spec);
  return spec;
}

/// Returns the logits of a long prompt, whose last tokens are decoded, and of a short one in the same batch.
std::vector<float> compute_long_logits(const TinyModel& files, const LoadOptions& options, bool splits_sequence) {
  constexpr Index kLength = 5 * kPageTokens + 9;
  std::mt19937 random(7);
  std::vector<Token> prompt(kLength);
  for (Token& token : prompt) token = static_cast<Token>(random() % kTinyVocabSize);
  const LoadedModel model(get_world(), files.get_directory(), read_spec(files, splits_sequence), options);
  Engine engine(model, {.context_length = kLength,
                        .max_running_sequences = 2,
                        .max_sequence_length = kLength,
                        .needs_all_logits = true});
  std::vector<Request> requests;
  requests.push_back({prompt, LogitsTask{}, kLength - 3});
  requests.push_back({{prompt.rbegin(), prompt.rbegin() + 5}, LogitsTask{}, 4});
  std::vector<float> logits;
  for (const RequestResult& result : run_requests(engine, std::move(requests))) logits.append_range(result.values);
  return logits;
}

DEVICE_TEST("a split cache gives the logits of a replicated one", "[.][split]") {
  for (const char* name : kSplitModels) {
    const TinyModel files(name);
    for (const bool exact : {false, true}) {
      CAPTURE(name, exact);
      const LoadOptions options{{.device = device, .thread_count = 1, .exact = exact}, DType::f32};
      const std::vector<float> expected = compute_long_logits(files, options, false);
      const std::vector<float> actual = compute_long_logits(files, options, true);
      if (!get_world().is_root()) continue;
      CHECK(compute_relative_error(actual, expected) <= (exact ? 0 : get_logit_tolerance(DType::f32)));
    }
  }
}

DEVICE_TEST("several ranks split the cache by sequence", "") {
  for (const int rank_count : {3, 8}) {
    run_and_get_output(make_mpirun_command(rank_count) +
                       make_self_command(device == Device::cuda ? "[split][cuda]" : "[split][cpu]"));
  }
}

TEST_CASE("ranks that split the cache hold it once at every size") {
  for (const char* name : kSplitModels) {
    const ModelSpec spec = read_spec(TinyModel(name), true);
    for (int tp_size = 1; tp_size <= 20; ++tp_size) {
      CAPTURE(name, tp_size);
      CHECK(spec.get_kv_replication(tp_size) == 1);
    }
  }
}

TEST_CASE("attention that cannot split its cache is rejected by name") {
  for (const auto& [name, feature] : {std::pair{"variants/linear/gqa", "linear attention"},
                                      {"variants/low-rank/biases", "low-rank attention"},
                                      {"variants/gates/uneven", "pruned heads"}}) {
    CHECK_THROWS_WITH(read_spec(TinyModel(name), true), Catch::Matchers::ContainsSubstring(feature));
  }
}

}  // namespace
}  // namespace rankwise::testing
