// The configs of mixture-of-experts families, and the partition of their experts.

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <tuple>
#include <utility>

#include "core/json.hpp"
#include "loader/shape_only.hpp"
#include "models/registry.hpp"
#include "support/tiny_model.hpp"

namespace rankwise::testing {
namespace {

ModelSpec read_moe_spec(const char* name, const char* changes) {
  const TinyModel model(name);
  model.patch_config(changes);
  return read_model_spec(model.get_directory());
}

TEST_CASE("an invalid or unsupported expert setting is rejected by name") {
  for (const auto& [model, key, value] : std::initializer_list<std::tuple<const char*, const char*, Json>>{
           {"mixtral/plain", "num_experts_per_tok", 5},
           {"mixtral/plain", "num_local_experts", 0},
           {"qwen3-moe/plain", "num_experts", 1025},
           {"qwen3-moe/plain", "decoder_sparse_step", 0},
           {"granite-moe/plain", "residual_multiplier", 0},
           {"deepseek-v2-moe/plain", "topk_method", "noaux_tc"},
           {"deepseek-v2-moe/plain", "norm_topk_prob", true},
           {"deepseek-v2-moe/plain", "mlp_bias", true},
           {"deepseek-v2-moe/plain", "moe_layer_freq", 2},
           {"deepseek-v2-moe/groups", "n_group", 5},
           {"deepseek-v3-moe/plain", "n_group", 12},
           {"deepseek-v3-moe/plain", "topk_group", 5},
           {"deepseek-v3-moe/plain", "scoring_func", "softmax"},
           {"glm4-moe/plain", "n_shared_experts", -1},
           {"minimax-m2/plain", "shared_intermediate_size", 64},
           {"minimax-m2/plain", "qk_norm_type", "per_head"},
       }) {
    CHECK_THROWS_WITH(read_moe_spec(model, Json{{key, value}}.dump().c_str()), Catch::Matchers::ContainsSubstring(key));
  }
}

TEST_CASE("the expert count may have either of its names") {
  const ModelSpec spec = read_moe_spec("qwen3-moe/plain", R"({"num_experts": null, "num_local_experts": 7})");
  CHECK(spec.layers[1].moe.value_or(MoeSpec{}).expert_count == 7);
}

TEST_CASE("classes of weights give the sum of all weights' sizes, even if one expert is not quantized") {
  const ModelSpec spec = read_moe_spec("qwen3-moe/plain", R"({"quantization_config": {"quant_method": "fp8",
      "weight_block_size": [8, 8], "modules_to_not_convert": ["model.layers.1.mlp.experts.3"]}})");
  const std::vector<WeightSpec> weights = spec.list_weights();
  const ShapeOnlyWeights source(spec.quantization);
  CHECK(spec.list_weight_classes(2).size() < weights.size() / 2);
  for (const int tp_size : {1, 2, 5}) {
    for (Shard shard{0, tp_size}; shard.rank < tp_size; ++shard.rank) {
      Index expected_bytes = 0;
      for (const WeightSpec& weight : weights)
        expected_bytes += get_local_byte_count(source, weight, shard, DType::bf16);
      CHECK(spec.get_weight_bytes(shard, DType::bf16) == expected_bytes);
    }
  }
}

TEST_CASE("each expert's blocks are partitioned, and the ranks' totals differ by at most one expert") {
  constexpr Index kSize = 3 * kShardBlockSize;
  const std::vector<WeightSpec> weights =
      read_moe_spec("mixtral/plain", R"({"intermediate_size": 192, "num_local_experts": 10, "num_hidden_layers": 12})")
          .list_weights();
  for (int tp_size = 1; tp_size <= 9; ++tp_size) {
    CAPTURE(tp_size);
    std::vector<Index> totals(tp_size);
    for (const WeightSpec& weight : weights) {
      if (!weight.segments.front().tensor.ends_with("w2.weight")) continue;
      Index end = 0;
      for (int rank = 0; rank < tp_size; ++rank) {
        const Range columns = weight.segments.front().get_local_range({rank, tp_size});
        REQUIRE(columns.begin == std::exchange(end, columns.end));
        totals[rank] += columns.size();
      }
      REQUIRE(end == kSize);
    }
    const auto [min_total, max_total] = std::ranges::minmax(totals);
    CHECK(min_total > 0);
    CHECK(max_total - min_total <= (120 % tp_size == 0 ? 0 : kSize));
  }
}

}  // namespace
}  // namespace rankwise::testing
