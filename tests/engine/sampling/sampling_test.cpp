#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <numeric>
#include <set>

#include "engine/tiny_engine.hpp"
#include "support/device_data.hpp"

namespace rankwise::testing {
namespace {

constexpr Index kSampleCount = 200;

/// Samples from one row of logits with `kSampleCount` random streams. The rank holds only its shard of the row.
std::vector<Token> sample_tokens(const Rank& rank, const std::vector<double>& logits, const SamplingState& state) {
  const Range local_range = make_block_partition(std::ssize(logits)).get_local_range(rank.shard);
  HostMatrix local_logits(kSampleCount, local_range.size());
  std::vector<SamplingState> states(kSampleCount, state);
  for (Index row = 0; row < kSampleCount; ++row) {
    std::ranges::copy(std::span(logits).subspan(local_range.begin, local_range.size()), local_logits[row].begin());
    states[row].stream = generate_random_bits(1, row);
  }
  const GuardedMatrix slice(*rank.backend, local_logits, DType::f32);
  const GuardedArray<SamplingState> device_states(*rank.backend, states);
  const Sampler sampler(rank, kSampleCount);
  sampler.sample_tokens({slice.get_view(), static_cast<Token>(local_range.begin)}, device_states.data(),
                        {true, state.inverse_temperature > 0, state.top_k > 0, state.top_p < 1});
  std::vector<Token> tokens;
  for (const PackedArgmax sample : download(*rank.backend, sampler.get_samples(), kSampleCount)) {
    tokens.push_back(unpack_token(sample));
  }
  return tokens;
}

DEVICE_TEST("samples and ties match a single rank for any split of the vocabulary", "[ranks]") {
  Rank rank = start_rank(get_world(), {.device = device, .thread_count = 1});
  const auto sample_distinct = [&](const std::vector<double>& logits, const SamplingState& state) {
    const std::vector<Token> tokens = sample_tokens(rank, logits, state);
    Rank single_rank{.backend = std::move(rank.backend), .communicator = make_single_rank_communicator()};
    CHECK(tokens == sample_tokens(single_rank, logits, state));
    rank.backend = std::move(single_rank.backend);
    return std::set(tokens.begin(), tokens.end());
  };

  std::vector<double> tied(kTinyVocabSize, -9);
  tied[140] = tied[70] = tied[63] = -2;
  CHECK(sample_distinct(tied, {}) == std::set{63});
  CHECK(sample_distinct(tied, {.inverse_temperature = 1, .top_k = 2}) == std::set{63, 70, 140});
  CHECK(sample_distinct(tied, {.inverse_temperature = 1, .top_p = 0.1F}) == std::set{63, 70, 140});

  // One block, so that all ranks but one have no logits, and an empty shard must not win the reduction.
  std::vector<double> negative(kShardBlockSize, -30);
  negative[5] = -3;
  CHECK(sample_distinct(negative, {}) == std::set{5});
  CHECK(sample_distinct(negative, {.inverse_temperature = 1}) == std::set{5});

  Random random(1);
  const HostMatrix row = HostMatrix::make_random(random, 1, 300, DType::f32, 2);
  for (const SamplingState& state : {SamplingState{0, 1}, SamplingState{0, 0.5F, 30}, SamplingState{0, 1, 0, 0.8F},
                                     SamplingState{0, 0.7F, 50, 0.9F}}) {
    CHECK(sample_distinct({row[0].begin(), row[0].end()}, state).size() > 10);
  }
}

/// Softmax at the temperature, then top-k, then top-p, then min-p.
std::vector<double> compute_probabilities(std::span<const float> logits, const SamplingParams& sampling) {
  std::vector<std::size_t> order(logits.size());
  std::ranges::iota(order, 0);
  std::ranges::sort(order, std::greater{}, [&](std::size_t token) { return logits[token]; });
  if (sampling.top_k > 0) order.resize(sampling.top_k);
  const auto weight = [&](std::size_t token) { return std::exp(double{logits[token]} / sampling.temperature); };
  const double total = std::transform_reduce(order.begin(), order.end(), 0.0, std::plus{}, weight);
  std::vector<double> result(logits.size());
  double retained_mass = 0;
  for (const std::size_t token : order) {
    const bool passes_min_p = weight(token) >= sampling.min_p * weight(order.front());
    if (retained_mass < sampling.top_p * total && passes_min_p) retained_mass += result[token] = weight(token);
  }
  for (double& probability : result) probability /= retained_mass;
  return result;
}

DEVICE_TEST("seeds sample tokens with the probabilities of transformers' logits", "") {
  constexpr Index kSeedCount = 8000;
  const TinyModel files("gpt2/plain");
  const LoadedModel model = load_model(files, device);
  Engine engine(model, {.context_length = 8, .max_running_sequences = 64, .max_sequence_length = 8});
  const std::vector<float> logits = files.read_reference_logits();
  std::vector<Token> prompt = TinyModel::get_default_prompt();
  prompt.resize(kReferenceStep);

  for (SamplingParams sampling :
       {SamplingParams{1}, SamplingParams{0.5F}, SamplingParams{2, 7}, SamplingParams{1, 0, 0.6F},
        SamplingParams{0.7F, 20, 0.8F}, SamplingParams{.temperature = 2, .min_p = 0.3F},
        SamplingParams{.temperature = 1, .top_p = 0.7F, .min_p = 0.1F}}) {
    CAPTURE(sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p);
    std::vector<Request> requests;
    for (; sampling.seed < kSeedCount; ++sampling.seed) requests.push_back({prompt, GenerateTask{1, sampling}});
    std::vector<double> counts(kTinyVocabSize);
    for (const RequestResult& result : run_requests(engine, requests)) ++counts.at(result.tokens.at(0));

    const std::vector<double> expected = compute_probabilities(std::span(logits).first(kTinyVocabSize), sampling);
    double chi_squared = 0;
    double degrees_of_freedom = 0;
    for (Index token = 0; token < kTinyVocabSize; ++token) {
      const double mean = expected[token] * kSeedCount;
      if (mean == 0) CHECK(counts[token] == 0);
      if (mean < 5) continue;  // Too rare for the statistic.
      chi_squared += std::pow(counts[token] - mean, 2) / mean;
      ++degrees_of_freedom;
    }
    CHECK(chi_squared < degrees_of_freedom + 5 * std::sqrt(2 * degrees_of_freedom));
  }
}

DEVICE_TEST("each position of a seeded completion uses different noise", "") {
  const TinyModel files("gpt2/plain");
  const LoadedModel model = load_model(files, device);
  Engine engine(model, {.context_length = 64, .max_sequence_length = 64});
  const Request request{{1}, GenerateTask{60, {.temperature = 1e6F, .seed = 1}}};
  const std::vector<RequestResult> results = run_requests(engine, {request, request});
  CHECK(results[0].tokens == results[1].tokens);
  CHECK(std::set(results[0].tokens.begin(), results[0].tokens.end()).size() > 40);  // 50 on average.
}

TEST_CASE("generation_config.json's defaults are read, and unsupported settings are rejected") {
  using Catch::Matchers::ContainsSubstring;
  const auto read = [](std::string_view json) {
    const TemporaryDirectory directory;
    write_file(directory.get_path() / "generation_config.json", json);
    return read_model_defaults(directory.get_path());
  };
  const SamplingOverrides qwen =
      read(R"({"do_sample": true, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05})");
  CHECK((qwen.temperature == 0.7F && qwen.top_k == 20 && qwen.top_p == 0.8F));
  CHECK(qwen.repetition_penalty == 1.05F);
  const SamplingParams overridden =
      read(R"({"min_p": 0.1, "presence_penalty": 1.5, "frequency_penalty": -1})").apply_to({.top_k = 3});
  CHECK((overridden.min_p == 0.1F && overridden.presence_penalty == 1.5F && overridden.frequency_penalty == -1 &&
         overridden.top_k == 3));
  CHECK_NOTHROW(read(R"({"typical_p": 1.0, "top_h": 0, "suppress_tokens": null})"));
  CHECK_THROWS_WITH(read(R"({"typical_p": 0.9})"),
                    ContainsSubstring("typical_p") && ContainsSubstring("--no-model-defaults"));
  CHECK(read(R"({"do_sample": false, "temperature": 0.7})").temperature == 0);
  CHECK(read(R"({"do_sample": true})").temperature == 1);
  CHECK(!read("{}").temperature);
  CHECK(!read_model_defaults(TemporaryDirectory().get_path()).temperature);
  CHECK_THROWS_WITH(read(R"({"top_p": 2})"), ContainsSubstring("top_p"));
}

TEST_CASE("the sampler's tests pass over NCCL", "[cuda]") { run_on_ranks(require_gpu(), 2); }

}  // namespace
}  // namespace rankwise::testing
