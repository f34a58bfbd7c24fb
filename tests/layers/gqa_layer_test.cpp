#include "layers/gqa_layer.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>

#include "layers/host_math.hpp"
#include "support/ranks.hpp"
#include "support/tiny_model.hpp"

namespace rankwise::testing {
namespace {

using Catch::Matchers::ContainsSubstring;

constexpr Index kBatchSize = 2;
constexpr int kHiddenSize = 20;
constexpr double kMasked = -std::numeric_limits<double>::infinity();

/// Random weights, and a float64 reference that computes one query and head at a time.
class ReferenceLayer {
 public:
  ReferenceLayer(Random& random, const GqaConfig& config, DType type)
      : config_(config),
        first_key_(Index{config.heads} * config.key_size),
        first_value_(first_key_ + Index{config.kv_heads} * config.key_size),
        qkv_(HostMatrix::make_random(random, first_value_ + Index{config.kv_heads} * config.value_size, kHiddenSize,
                                     type, 0.25)),
        output_(HostMatrix::make_random(random, kHiddenSize, Index{config.heads} * config.value_size, type, 0.25)) {
    weights.add("qkv_proj.weight", {qkv_.get_row_count(), kHiddenSize}, to_floats(qkv_));
    weights.add("o_proj.weight", {kHiddenSize, output_.get_column_count()}, to_floats(output_));
  }

  /// `get_score_bias(sequence, head, query, key)` is added to the scaled score.
  HostMatrix operator()(const HostMatrix& x, const HostMatrix& context, const auto& get_score_bias) const {
    const HostMatrix queries = multiply_transposed(x, qkv_);
    const HostMatrix context_qkv = multiply_transposed(context, qkv_);
    const Index length = x.get_row_count() / kBatchSize;
    const Index key_count = context.get_row_count() / kBatchSize;
    HostMatrix attention_output(x.get_row_count(), output_.get_column_count());
    for (Index row = 0; row < x.get_row_count(); ++row) {
      for (Index head = 0; head < config_.heads; ++head) {
        const Index kv_head = head / (config_.heads / config_.kv_heads);
        const auto query = queries[row].subspan(head * config_.key_size, config_.key_size);
        const auto result = attention_output[row].subspan(head * config_.value_size, config_.value_size);
        double total = 0;
        for (Index key = 0; key < key_count; ++key) {
          const auto source = context_qkv[row / length * key_count + key];
          const double score =
              std::inner_product(query.begin(), query.end(), &source[first_key_ + kv_head * config_.key_size], 0.0);
          const double weight =
              std::exp(score / std::sqrt(config_.key_size) + get_score_bias(row / length, head, row % length, key));
          total += weight;
          for (Index i = first_value_ + kv_head * config_.value_size; double& value : result) {
            value += weight * source[i++];
          }
        }
        for (double& value : result) value = total > 0 ? value / total : 0;
      }
    }
    return multiply_transposed(attention_output, output_);
  }

  MemoryWeights weights;

 private:
  GqaConfig config_;
  Index first_key_;
  Index first_value_;
  HostMatrix qkv_;
  HostMatrix output_;
};

/// Returns random score biases that mask a third of the keys, and all keys for query 1.
HostMatrix make_random_mask(Random& random, Index plane_count, Index query_count, Index key_count) {
  HostMatrix mask(plane_count * query_count, key_count);
  for (Index row = 0; row < mask.get_row_count(); ++row) {
    for (double& score : mask[row]) {
      score = row % query_count == 1 || sample_uniform_index(random, 3) == 0
                  ? kMasked
                  : static_cast<double>(sample_uniform_index(random, 17) - 8) / 4;
    }
  }
  return mask;
}

struct Call {
  Index query_count;
  Index key_count;  ///< Self-attention if it equals `query_count`; otherwise the context length.
  bool causal;
  int mask_dimensions;  ///< Zero for no mask.
};

void check_call(const GqaLayer& layer, const ReferenceLayer& reference, Index head_count, const Call& call, DType type,
                Random& random) {
  CAPTURE(call.query_count, call.key_count, call.causal, call.mask_dimensions);
  const HostMatrix x = HostMatrix::make_random(random, kBatchSize * call.query_count, kHiddenSize, type);
  const HostMatrix context = call.key_count == call.query_count
                                 ? x
                                 : HostMatrix::make_random(random, kBatchSize * call.key_count, kHiddenSize, type);
  const Index plane_count = std::array<Index, 5>{0, 0, 1, kBatchSize, kBatchSize * head_count}.at(call.mask_dimensions);
  const HostMatrix mask = make_random_mask(random, plane_count, call.query_count, call.key_count);
  const HostMatrix expected = reference(x, context, [&](Index sequence, Index head, Index query, Index key) {
    if (call.causal && key > query + call.key_count - call.query_count) return kMasked;
    const Index plane = call.mask_dimensions == 4 ? sequence * head_count + head : sequence;
    return plane_count == 0 ? 0 : mask[plane % plane_count * call.query_count + query][key];
  });

  const std::vector<float> inputs = to_floats(x);
  const std::vector<float> scores = to_floats(mask);
  const Sequences sequences{inputs, kBatchSize, call.query_count};
  const std::vector<float> actual =
      call.key_count == call.query_count
          ? layer(sequences, {call.causal, scores})
          : layer(sequences, {to_floats(context), kBatchSize, call.key_count}, {call.causal, scores});
  // Values are rounded to `type` about five times between input and output.
  const double unit_roundoff = type == DType::bf16 ? 0x1p-8 : 0x1p-11;
  CHECK(compute_relative_error(actual, to_floats(expected)) < (type == DType::f32 ? 1e-5 : 5 * unit_roundoff));
  if (plane_count > 0) {
    CHECK(std::vector(&actual.at(kHiddenSize), &actual.at(Index{2} * kHiddenSize)) ==
          std::vector<float>(kHiddenSize, 0));
  }
}

void check_against_reference(const Rank& rank, const std::vector<GqaConfig>& configs) {
  Random random(1);
  for (const GqaConfig& config : configs) {
    CAPTURE(config.heads, config.kv_heads, config.key_size, config.value_size, rank.shard.size);
    const ReferenceLayer reference(random, config, rank.backend->get_dtype());
    const GqaLayer layer(rank, config, reference.weights);
    for (const Call& call :
         {Call{7, 7, false, 0}, Call{70, 70, true, 0}, Call{1, 9, true, 0}, Call{9, 4, true, 0}, Call{5, 67, false, 0},
          Call{6, 6, false, 2}, Call{3, 11, false, 3}, Call{5, 8, true, 4}, Call{9, 3, false, 4}}) {
      check_call(layer, reference, config.heads, call, rank.backend->get_dtype(), random);
    }
  }
}

DEVICE_TEST("GqaLayer matches reference attention in every type", "") {
  for (const DType type : kDTypes) {
    CAPTURE(type);
    check_against_reference(make_isolated_rank(device, {}, type), {{kHiddenSize, 4, 4, 8, 8},
                                                                   {kHiddenSize, 6, 2, 64, 32},
                                                                   {kHiddenSize, 5, 1, 6, 10},
                                                                   {kHiddenSize, 4, 2, 5, 3}});
  }
}

DEVICE_TEST("GqaLayer gives every rank the complete result for any head partition", "[ranks]") {
  check_against_reference(start_rank(get_world(), {.device = device, .thread_count = 1}), {{kHiddenSize, 3, 1, 8, 4},
                                                                                           {kHiddenSize, 6, 3, 4, 8},
                                                                                           {kHiddenSize, 4, 2, 8, 8},
                                                                                           {kHiddenSize, 2, 2, 8, 8},
                                                                                           {kHiddenSize, 28, 4, 4, 2},
                                                                                           {kHiddenSize, 71, 1, 2, 2}});
}

DEVICE_TEST("the multi-rank layer tests pass under mpirun", "") {
  for (const int rank_count : device == Device::cpu ? std::vector{2, 3, 4, 8} : std::vector{3}) {
    run_on_ranks(device, rank_count);
  }
}

TEST_CASE("GqaLayer rejects inconsistent sizes") {
  Random random(2);
  const Rank rank = make_isolated_rank(Device::cpu);
  const GqaConfig config{kHiddenSize, 4, 2, 8, 8};
  const ReferenceLayer reference(random, config, DType::f32);
  CHECK_THROWS_WITH(GqaLayer(rank, {kHiddenSize, 4, 3, 8, 8}, reference.weights),
                    ContainsSubstring("cannot be grouped"));
  CHECK_THROWS_WITH(GqaLayer(rank, {kHiddenSize, 4, 4, 8, 8}, reference.weights), ContainsSubstring("has shape"));
  CHECK_THROWS_WITH(GqaLayer(rank, config, MemoryWeights()), ContainsSubstring("qkv_proj.weight was not supplied"));

  const GqaLayer layer(rank, config, reference.weights);
  const std::vector<float> x(Index{6} * kHiddenSize);
  const std::vector<float> three_planes(27);
  CHECK_THROWS_WITH(layer({x, 2, 4}), ContainsSubstring("shape [2, 4, 20]"));
  CHECK_THROWS_WITH(layer({x, 2, 3}, Sequences{x, 3, 2}), ContainsSubstring("batch"));
  CHECK_THROWS_WITH(layer({x, 2, 3}, {.scores = three_planes}), ContainsSubstring("a mask of 27 values"));
}

}  // namespace
}  // namespace rankwise::testing
