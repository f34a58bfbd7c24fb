// Sparse attention, latent caches, uneven groups and linear attention.

#include <array>
#include <cmath>
#include <limits>
#include <numeric>
#include <ranges>

#include "kernels/attention_fixture.hpp"
#include "support/backends.hpp"

namespace rankwise::testing {
namespace {

constexpr StepPart kPaddingRow{};
/// With these scales, some keys and values are subnormal, and values beyond 2.24 saturate.
constexpr KvFormat kFp8Cache{.is_fp8 = true, .key_scale = 0.7F, .value_scale = 0.005F};
constexpr KvFormat kFp8Latents{.is_fp8 = true, .key_scale = 0.005F, .value_scale = 0.005F};

std::vector<int> make_head_range(int begin, int end) {
  std::vector<int> heads(end - begin);
  std::ranges::iota(heads, begin);
  return heads;
}

/// Checks prefills from position 0 and from mid-page, decodes that fill a page and start one, and mixed steps.
/// Position 200 ends a step in each sequence, so latents may be truncated there.
void check_steps(Backend& backend, const AttentionVariant& variant) {
  INFO(variant.describe());
  AttentionFixture sequences(backend, variant, {461, 200, 70});
  sequences.fill_cache({{0, {0, 200}}});
  sequences.fill_cache({{0, {200, 383}}});
  sequences.check({{1, {0, 130}}, {2, {0, 2}}});
  sequences.check({{0, {383, 384}}, kPaddingRow, {2, {2, 3}}, {1, {130, 131}}});
  sequences.check({kPaddingRow, {0, {384, 385}}, {1, {131, 200}}});
  sequences.check({{0, {385, 460}}});
  sequences.check({kPaddingRow, {0, {460, 461}}, {2, {3, 70}}});
}

/// Checks each kernel once: a prefill, decodes, and the verification of drafts alone and in a batch.
void check_short_steps(Backend& backend, const AttentionVariant& variant) {
  INFO(variant.describe());
  AttentionFixture sequences(backend, variant, {335, 110, 72});
  sequences.fill_cache({{0, {0, 317}}});
  sequences.check({{1, {0, 101}}, {2, {0, 69}}});
  sequences.check({{0, {317, 318}}, kPaddingRow, {2, {69, 70}}});
  sequences.check({{0, {318, 323}}});
  sequences.check({{1, {101, 102}}, {2, {70, 72}}, {0, {323, 335}}});
}

/// Compares the last rows of a sequence, which has more pages than any backend has KV splits, with the same rows in
/// other steps, in other batches, and on a rank with a subset of the heads.
void check_same_bits(Backend& backend, const AttentionVariant& variant, Range shard_heads) {
  INFO(variant.describe());
  constexpr Index kStart = 2225;
  constexpr Index kEnd = 2260;
  AttentionFixture unsharded(backend, variant, {kEnd});
  unsharded.fill_cache({{0, {0, kStart}}});
  const HostMatrix expected = unsharded.run_step({{0, {kStart, kEnd}}});

  AttentionVariant shard_variant = variant;
  const auto heads = variant.shard.queries.begin();
  shard_variant.shard.queries.assign(heads + shard_heads.begin, heads + shard_heads.end);
  AttentionFixture sharded(backend, shard_variant, {kEnd, 20});
  const auto check = [&](const StepParts& parts, Index first_row, Range positions) {
    INFO("positions from " << positions.begin);
    const HostMatrix output = sharded.run_step(parts);
    const Index size = variant.shard.value_size;
    expect_same_bits(
        slice_table(output, Range{0, positions.size()}.shift_by(first_row), {0, output.get_column_count()}),
        slice_table(expected, positions.shift_by(-kStart), {shard_heads.begin * size, shard_heads.end * size}));
  };
  sharded.fill_cache({{0, {0, 1001}}});
  sharded.fill_cache({{0, {1001, kStart}}});
  check({{0, {kStart, 2226}}}, 0, {kStart, 2226});
  check({kPaddingRow, {1, {0, 19}}, {0, {2226, 2240}}}, 20, {2226, 2240});
  check({{1, {19, 20}}, {0, {2240, 2241}}}, 1, {2240, 2241});
  check({{0, {2241, 2244}}}, 0, {2241, 2244});
  check({{0, {2244, kEnd}}}, 0, {2244, kEnd});
}

/// Runs linear attention on random sequences. Their states are initialized to NaN.
class LinearAttentionFixture {
 public:
  LinearAttentionFixture(Backend& backend, const HeadShard& shard, const std::vector<int>& lengths)
      : backend_(backend),
        shard_(shard),
        heads_(shard.get_heads()),
        states_(backend, std::ssize(lengths) * heads_.get_state_size()) {
    const DType type = backend.get_activation_type();
    for (Index seed = 0; const int length : lengths) {
      qkv_.push_back(
          concatenate_columns({make_random_heads(++seed, shard.queries, length, shard.key_size, type),
                               make_random_heads(++seed, shard.get_kv_heads(), length, shard.key_size, type),
                               make_random_heads(++seed, shard.get_kv_heads(), length, shard.value_size, type)}));
    }
  }

  HostMatrix run_step(const StepParts& parts, int chunk_size) const { return run(make_batch(parts), chunk_size); }

  void check(Random& random, const StepParts& parts, int chunk_size) const {
    const BatchFixture batch = make_batch(parts);
    Comparison output("linear attention", run(batch, chunk_size));
    for (Index row = 0; row < batch.get_row_count(); ++row) output.expect_written(row, batch[row].second >= 0);
    for (const Index pair : sample_indices(random, batch.get_row_count() * heads_.query_count, 16)) {
      const auto [sequence, position] = batch[pair / heads_.query_count];
      const auto head = static_cast<int>(pair % heads_.query_count);
      if (position < 0) continue;
      for (Index column = Index{head} * heads_.value_size;
           const Bounded value : get_expected_output(qkv_[sequence], position, head)) {
        output.expect(pair / heads_.query_count, column++, value);
      }
    }
    output.report();
  }

 private:
  BatchFixture make_batch(const StepParts& parts) const {
    return {backend_, parts, [](const StepPart& part) { return std::vector{part.sequence}; }};
  }

  HostMatrix run(const BatchFixture& batch, int chunk_size) const {
    const GuardedMatrix qkv(backend_, batch.gather(qkv_));
    const GuardedMatrix output(backend_, batch.get_row_count(), heads_.get_output_width());
    const KvCache cache{states_.data(), std::ssize(qkv_), heads_};
    backend_.run(LinearAttentionOp{qkv.get_view(), cache, batch.get_view(), chunk_size, output.get_view()});
    states_.read();
    return output.read();
  }

  /// Computes the output as a weighted mean of the values, without a recurrent state.
  std::vector<Bounded> get_expected_output(const HostMatrix& qkv, Index position, int head) const {
    const auto feature = [](double x) { return x > 0 ? x + 1 : std::exp(x); };
    const int kv_head = shard_.get_kv_head(head);
    const Row query = get_head_slice(qkv[position], head, heads_.key_size);
    std::vector<double> features(query.size());
    std::ranges::transform(query, features.begin(), feature);
    std::vector<Bounded> sums(heads_.value_size);
    double denominator = 1e-6;
    for (Index token = 0; token <= position; ++token) {
      const Row key = get_head_slice(qkv[token], heads_.query_count + kv_head, heads_.key_size);
      double weight = 0;
      for (std::size_t i = 0; i < key.size(); ++i) weight += features[i] * feature(key[i]);
      denominator += weight;
      for (Index i = 0; const double value :
                        get_head_slice(qkv[token].subspan(heads_.get_key_columns().end), kv_head, heads_.value_size)) {
        sums[i].value += weight * value;
        sums[i++].error += weight * std::abs(value);
      }
    }
    const double ulps = 8 + std::sqrt(position) + std::sqrt(heads_.key_size);
    for (Bounded& sum : sums) {
      sum = Bounded{sum.value / denominator, sum.error / denominator * ulps * kUlp}.round_to(
          backend_.get_activation_type());
    }
    return sums;
  }

  Backend& backend_;
  HeadShard shard_;
  Heads heads_;
  std::vector<HostMatrix> qkv_;
  GuardedArray<float> states_;
};

}  // namespace

BACKEND_TEST("attention in uneven groups matches float64", "[variants]") {
  check_steps(backend, {.shard = {12, 64, 64, {1, 13, 14, 15, 16, 17, 18, 19, 20, 22, 23, 40, 47}}, .alibi = true});
  check_steps(backend, {.shard = {3, 20, 12, {2, 3, 5, 9}}, .window = 100});
}

BACKEND_TEST("sparse attention matches float64, and reads no page that it skips", "[variants]") {
  check_steps(backend, {.shard = {4, 128, 128, make_head_range(0, 4)}, .budget = 4});
  check_steps(backend, {.shard = {20, 64, 64, make_head_range(18, 40)}, .alibi = true, .budget = 2});
  check_steps(backend, {.shard = {3, 48, 16, {0, 2, 7}}, .window = 270, .budget = 4});
  check_steps(backend, {.shard = {2, 20, 36, make_head_range(1, 4)}, .window = 330, .alibi = true, .budget = 5});
  check_steps(backend, {.shard = {2, 16, 16, make_head_range(0, 2)}, .budget = 8});
}

BACKEND_TEST("absorbed MLA attention matches float64", "[variants]") {
  check_steps(backend, {.shard = {128, 576, 512, make_head_range(3, 5)}, .latent_dim = 576});
  check_steps(backend, {.shard = {140, 24, 16, make_head_range(0, 140)}, .latent_dim = 24});
  check_steps(backend, {.shard = {8, 42, 34, {1, 2, 6}}, .budget = 4, .latent_dim = 42});
}

BACKEND_TEST("attention with up-projected keys and values matches float64", "[variants]") {
  check_steps(backend,
              {.shard = {2, 256, 256, {0, 1}}, .latent_dim = 48, .has_up_projection = true, .rotary_size = 128});
  check_steps(
      backend,
      {.shard = {3, 20, 36, {2, 3, 5}}, .window = 150, .alibi = true, .latent_dim = 10, .has_up_projection = true});
  for (const int budget : {0, 4}) {
    check_steps(backend, {.shard = {2, 32, 32, make_head_range(1, 4)},
                          .budget = budget,
                          .latent_dim = 44,
                          .has_up_projection = true,
                          .truncate_from_position = 200,
                          .rotary_size = 12,
                          .biased = true,
                          .normed = true});
  }
}

BACKEND_TEST("attention with sinks matches float64", "[variants][sinks]") {
  check_short_steps(backend, {.shard = {8, 64, 64, make_head_range(5, 12)}, .window = 128, .has_sinks = true});
  check_short_steps(backend, {.shard = {11, 16, 16, make_head_range(0, 11)}, .has_sinks = true});
  check_short_steps(backend, {.shard = {2, 20, 12, {1, 2, 3}}, .has_sinks = true});
  check_short_steps(backend, {.shard = {2, 16, 16, {0, 1}}, .budget = 3, .has_sinks = true});
  check_short_steps(backend, {.shard = {3, 24, 16, {0, 1, 2}}, .latent_dim = 24, .has_sinks = true});
}

BACKEND_TEST("attention with heads wider than 256 matches float64", "[variants][wide]") {
  check_short_steps(backend, {.shard = {8, 512, 512, {6, 7}}});
  check_short_steps(backend, {.shard = {2, 266, 10, {1, 2}}, .window = 100, .has_sinks = true});
}

BACKEND_TEST("attention over an FP8 cache matches float64 over the rounded keys and values", "[variants][fp8]") {
  for (AttentionVariant variant : {AttentionVariant{.shard = {3, 64, 64, {2, 3, 4}}, .window = 128, .has_sinks = true},
                                   {.shard = {2, 96, 96, {0, 1}}},
                                   {.shard = {2, 128, 128, {0, 1}}},
                                   {.shard = {9, 48, 16, make_head_range(0, 9)}, .alibi = true},
                                   {.shard = {2, 20, 24, {1, 2}}, .alibi = true},
                                   {.shard = {2, 272, 18, {0, 1}}}}) {
    variant.format = kFp8Cache;
    check_short_steps(backend, variant);
  }
  check_short_steps(backend, {.shard = {3, 88, 72, {0, 1, 2}}, .latent_dim = 88, .format = kFp8Latents});
}

EXACT_TEST("attention with sinks over an FP8 cache is bit-identical for every head shard and division into steps",
           "[variants][exact][fp8]") {
  check_same_bits(backend, {.shard = {2, 16, 16, make_head_range(0, 4)}, .has_sinks = true, .format = kFp8Cache},
                  {1, 3});
  check_same_bits(
      backend, {.shard = {3, 24, 16, {0, 1, 2}}, .latent_dim = 24, .has_sinks = true, .format = kFp8Latents}, {2, 3});
}

TEST_CASE("FP8 encoding rounds to nearest even, and saturates instead of overflowing to NaN", "[fp8]") {
  // Every f16 value, which includes every tie.
  std::vector<std::uint16_t> halves(1 << 16);
  std::ranges::iota(halves, 0);
  const HostMatrix values = HostMatrix::from_matrix({halves.data(), DType::f16, 1, std::ssize(halves)});
  const HostMatrix expected = round_to_fp8(values, 1);
  for (const auto [value, rounded] : std::views::zip(values[0], expected[0])) {
    const std::uint8_t code = encode_fp8(static_cast<float>(value));
    const bool is_nan = code % 128 == 127;
    if (is_nan != std::isnan(value) || (!is_nan && decode_weight(WeightEncoding::fp8_e4m3, code) != rounded)) {
      FAIL(value << " has the code " << int{code});
    }
  }
  CHECK(encode_fp8(-std::numeric_limits<float>::max()) == 0xFE);
}

EXACT_TEST("attention is bit-identical for every head shard and division into steps", "[variants][exact]") {
  check_same_bits(backend, {.shard = {4, 64, 64, make_head_range(0, 6)}}, {3, 4});
  check_same_bits(backend, {.shard = {20, 16, 32, make_head_range(0, 20)}, .window = 2100, .alibi = true}, {9, 12});
  check_same_bits(backend, {.shard = {2, 10, 10, make_head_range(0, 4)}, .window = 700}, {1, 3});
  check_same_bits(backend, {.shard = {2, 16, 16, make_head_range(0, 4)}, .budget = 9}, {2, 4});
  check_same_bits(backend, {.shard = {5, 24, 16, make_head_range(0, 5)}, .latent_dim = 24}, {2, 4});
  check_same_bits(backend,
                  {.shard = {2, 16, 16, make_head_range(0, 4)},
                   .budget = 6,
                   .latent_dim = 20,
                   .has_up_projection = true,
                   .rotary_size = 8},
                  {2, 4});
}

BACKEND_TEST("the pages with the highest scores are selected, and ties go to the lower page", "[variants]") {
  Random random(30);
  for (const auto& [pages, budget] : {std::pair{2, 2}, {33, 5}, {700, 32}, {100, 90}}) {
    INFO(budget << " of " << pages << " pages");
    PageScores scores{nullptr, 5, 4, pages, {1, 3}};
    std::vector<PackedArgmax> words;
    std::vector<std::int32_t> expected;
    for (Index line = 0; line < scores.row_count * scores.kv_head_count; ++line) {
      const Index row = line / scores.kv_head_count;
      std::vector<std::pair<double, std::int32_t>> ranking;
      for (std::int32_t page = 0; page < pages; ++page) {
        const auto score = static_cast<float>(row == 1 ? sample_normal(random)
                                                       : static_cast<double>(sample_uniform_index(random, 5) - 2));
        const bool is_scored = sample_uniform_index(random, 4) < row;
        words.push_back(is_scored ? pack_argmax(score, page) : 0);
        if (is_scored) ranking.emplace_back(-score, page);
      }
      if (!scores.local_heads.contains(line % scores.kv_head_count)) continue;
      std::ranges::copy(select_top_pages(ranking, budget), std::back_inserter(expected));
    }
    const GuardedArray device_words(backend, words);
    const GuardedArray<std::int32_t> selected(backend, std::ssize(expected));
    scores.data = device_words.data();
    backend.run(SelectPagesOp{scores, {selected.data(), budget}});
    CHECK(selected.read() == expected);
  }
}

BACKEND_TEST("a rank without heads scores no page", "[variants]") {
  const BatchFixture batch(backend, {{0, {100, 103}}}, [](const StepPart&) { return std::vector{0, 1}; });
  const GuardedMatrix empty_matrix(backend, 3, 0);
  const GuardedArray<PackedArgmax> words(backend, 12);
  const PagedAttentionOp attention{.queries = empty_matrix.get_view(),
                                   .cache = {.heads = {0, 0, 2, 0, 16, 16}},
                                   .batch = batch.get_view(),
                                   .output = empty_matrix.get_view(),
                                   .selected_pages = SelectedPages{nullptr, 2}};
  backend.run(ScorePagesOp{attention, nullptr, {words.data(), 3, 2, 2, {}}});
  CHECK(words.read() == std::vector<PackedArgmax>(12));
}

BACKEND_TEST("per-head GEMMs match float64 and are batch-invariant", "[variants]") {
  Random random(31);
  constexpr int kHeadCount = 3;
  for (const auto& [inputs, outputs, passthrough_size, splits_columns] :
       {std::tuple{128, 200, 64, true}, {18, 34, 6, true}, {512, 128, 0, false}, {34, 7, 0, false}}) {
    INFO("heads of " << passthrough_size << " and " << inputs << " values to " << outputs);
    const HostMatrix weight =
        HostMatrix::make_random(random, Index{outputs} * (splits_columns ? 1 : kHeadCount),
                                Index{inputs} * (splits_columns ? kHeadCount : 1), backend.get_dtype(), 0.1);
    const auto get_block = [&](Index head) {
      return slice_table(weight, Range{0, outputs}.shift_by(splits_columns ? 0 : head * outputs),
                         Range{0, inputs}.shift_by(splits_columns ? head * inputs : 0));
    };
    const auto multiply = [&](const HostMatrix& input, const HostMatrix& blocks, int heads) {
      const auto device_weight = make_weight(backend, blocks);
      const GuardedMatrix device_input(backend, input);
      const GuardedMatrix output(backend, input.get_row_count(), Index{heads} * (passthrough_size + outputs));
      backend.run(HeadGemmOp{device_input.get_view(), device_weight.get(), heads, splits_columns, passthrough_size,
                             output.get_view()});
      return output.read();
    };
    const HostMatrix input =
        HostMatrix::make_random(random, 37, Index{kHeadCount} * (passthrough_size + inputs), backend.get_dtype());
    Comparison output("head GEMM", multiply(input, weight, kHeadCount));
    for (Index row = 0; row < input.get_row_count(); ++row) output.expect_written(row);
    for (Index head = 0; head < kHeadCount; ++head) {
      const HostMatrix block = get_block(head);
      const Range columns = Range{0, passthrough_size + outputs}.shift_by(head * (passthrough_size + outputs));
      for (const Index row : sample_indices(random, input.get_row_count(), 3)) {
        const Row values = get_head_slice(input[row], head, passthrough_size + inputs);
        const NoisyRow multiplied = make_exact_row(values.last(inputs));
        for (Index i = 0; i < columns.size(); ++i) {
          output.expect(row, columns.begin + i,
                        i < passthrough_size
                            ? Bounded{values[i]}
                            : dot(multiplied, block[i - passthrough_size]).round_to(backend.get_activation_type()));
        }
      }
      const HostMatrix single_input = slice_table(
          input, {35, 36}, Range{0, passthrough_size + inputs}.shift_by(head * (passthrough_size + inputs)));
      expect_same_bits(multiply(single_input, block, 1), slice_table(output.get_actual(), {35, 36}, columns));
    }
    output.report();
  }
}

BACKEND_TEST("linear attention matches float64", "[variants]") {
  Random random(32);
  for (const auto& [shard, chunk_size] : {std::pair{HeadShard{1, 256, 256, {0}}, 256},
                                          {HeadShard{11, 20, 14, make_head_range(9, 22)}, 48},
                                          {HeadShard{4, 72, 34, {0, 5, 6, 7}}, 1}}) {
    INFO(describe(shard.get_heads()) << "; chunks of " << chunk_size);
    const LinearAttentionFixture sequences(backend, shard, {600, 260, 3});
    sequences.check(random, {{2, {0, 1}}, {1, {0, 255}}, {0, {0, 300}}}, chunk_size);
    sequences.check(random, {{0, {300, 301}}, kPaddingRow, {2, {1, 2}}, {1, {255, 256}}}, chunk_size);
    sequences.check(random, {kPaddingRow, {1, {256, 259}}, {0, {301, 599}}}, chunk_size);
    sequences.check(random, {{0, {599, 600}}, {1, {259, 260}}, {2, {0, 3}}}, chunk_size);
  }
}

EXACT_TEST("linear attention is bit-identical for every shard, step size and chunk_size", "[variants]") {
  const HostMatrix expected =
      LinearAttentionFixture(backend, {3, 24, 16, make_head_range(0, 6)}, {530}).run_step({{0, {0, 530}}}, 64);
  const LinearAttentionFixture sharded(backend, {3, 24, 16, make_head_range(2, 5)}, {530});
  for (const Range positions : {Range{0, 1}, Range{1, 200}, Range{200, 201}, Range{201, 530}}) {
    expect_same_bits(sharded.run_step({{0, positions}}, 48), slice_table(expected, positions, {32, 80}));
  }
}

}  // namespace rankwise::testing
