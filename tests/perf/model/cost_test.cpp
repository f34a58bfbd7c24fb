#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <random>

#include "core/json.hpp"
#include "engine/kv_cache/kv_cache_storage.hpp"
#include "engine/tiny_engine.hpp"
#include "models/variants.hpp"
#include "perf/measure/operation_timer.hpp"
#include "perf/model/observed_communicator.hpp"
#include "perf/model/prediction.hpp"

namespace rankwise::testing {
namespace {

using Catch::Matchers::ContainsSubstring;

/// Calls `check` with a model directory and a spec for each family and each attention variant.
void for_each_model(const std::function<void(const TinyModel&, const ModelSpec&)>& check) {
  for (const std::string& name : TinyModel::list_names()) {
    if (!name.ends_with("/plain") && !name.ends_with("/window")) continue;
    CAPTURE(name);
    const TinyModel files(name);
    check(files, read_model_spec(files.get_directory()));
  }
  const TinyModel files("llama/plain");
  for (const std::filesystem::path& path : std::filesystem::recursive_directory_iterator("tests/data/variants")) {
    if (path.extension() != ".npy") continue;
    CAPTURE(path);
    const Json variant = read_json(std::filesystem::path(path).replace_extension(".json"));
    ModelSpec spec = read_model_spec(Config(variant.at("config"), path));
    if (variant.contains("sparse_budget")) enable_sparse_attention(spec, variant["sparse_budget"]);
    check(files, spec);
  }
}

/// Counts the bytes allocated through it.
class MeteredBackend final : public Backend {
 public:
  explicit MeteredBackend(DType dtype) : Backend(dtype, DType::f32), inner_(make_cpu_backend(dtype, 1)) {}

  Index get_allocated_bytes() const { return bytes_; }

  std::string get_description() const override { return inner_->get_description(); }
  HardwareLimits measure_limits(int /*ranks_per_device*/) override { return {}; }
  Index get_free_memory() const override { return inner_->get_free_memory(); }
  Buffer allocate(Index bytes) override {
    bytes_ += bytes;
    return inner_->allocate(bytes);
  }
  Buffer allocate_staging(Index bytes) override { return inner_->allocate(bytes); }

  void copy(void* target, const void* source, Index bytes) override { inner_->copy(target, source, bytes); }

 private:
  std::unique_ptr<Weight> allocate_weight(Index row_count, Index column_count, const WeightFormat& format) override {
    bytes_ += format.get_byte_count(row_count, column_count, get_dtype());
    return inner_->make_weight(row_count, column_count, format);
  }
  void execute(const Operation& operation) override { inner_->run(operation); }

  std::unique_ptr<Backend> inner_;
  Index bytes_ = 0;
};

/// Loads rank 2 of 3 with random weights and without communication.
LoadedModel load_simulated_shard(const TinyModel& files, const ModelSpec& spec, bool exact = false) {
  const RankOptions rank{.device = Device::cpu,
                         .thread_count = 1,
                         .exact = exact,
                         .simulated_shard = Shard{2, 3},
                         .on_created = observe_collectives};
  return {get_world(), files.get_directory(), spec, {rank, DType::bf16, true}};
}

EngineConfig make_engine_config(const BenchCase& bench_case) {
  return {.context_length = bench_case.lengths.back(),
          .max_running_sequences = std::ssize(bench_case.lengths),
          .max_sequence_length = bench_case.lengths.back()};
}

std::string format_cost(const Cost& cost) {
  return fmt::format("{} {} {} {}", cost.name, cost.bytes, cost.flops, cost.activation_bytes);
}

std::vector<std::string> record_engine_costs(const LoadedModel& model, const BenchCase& bench_case) {
  std::vector<Request> requests;
  requests.reserve(bench_case.lengths.size());
  for (const Index length : bench_case.lengths) {
    requests.push_back(
        {.prompt = std::vector<Token>(length, 3), .assumed_cached_length = bench_case.get_cached_length(length)});
  }
  Engine engine(model, make_engine_config(bench_case));
  std::vector<std::string> costs;
  Backend& backend = *model.get_rank().backend;
  backend.get_observer() = std::make_unique<OperationTimer>(
      backend, [&](const TimedSpan& span) { costs.push_back(format_cost(span.cost)); });
  run_requests(engine, requests);
  backend.get_observer().reset();
  return costs;
}

TEST_CASE("a case names a phase and each sequence's length") {
  CHECK(BenchCase("decode:2:1024").lengths == std::vector<Index>{1024, 1024});
  CHECK(BenchCase("decode:3:10-30").lengths == std::vector<Index>{10, 20, 30});
  CHECK(BenchCase("prefill:1:7").phase == Phase::prefill);
  for (const char* text : {"", "decode", "decode:0:1", "decode:1:-1", "train:1:1", "verify:1:9", "decode:1:9:2",
                           "decode:1:99999999999999999999"}) {
    CHECK_THROWS_WITH(BenchCase(text), ContainsSubstring("is not a case"));
  }
  CHECK(BenchCase("verify:2:100:5").get_token_count() == 10);
  for (const char* text : {"verify:1:4:5", "verify:1:100:17"}) {
    CHECK_THROWS_WITH(BenchCase(text), ContainsSubstring("TOKENS must be at most"));
  }
  CHECK_THROWS_WITH(BenchCase("decode:2:9-8"), ContainsSubstring("shorter length"));
}

TEST_CASE("a verify case is one step in which every row needs logits") {
  for (const bool is_gpu : {false, true}) {
    const std::vector<DryRunStep> steps = plan_steps(BenchCase("verify:3:100:5"), {.is_gpu = is_gpu});
    REQUIRE(steps.size() == 1);
    CHECK(steps.front().output_count == 15);
    CHECK(steps.front().sequences.size() == 3);
    for (const SequenceRows& sequence : steps.front().sequences) {
      CHECK((sequence.row_count == 5 && sequence.length == 100));
    }
  }
}

TEST_CASE("a decode reads the experts that its batch is expected to select") {
  // One of four layers has experts: 2 of 5 for each token, with hidden size 24 and intermediate size 136.
  const TinyModel files("qwen3-moe/plain");
  const auto compute_decode_cost = [&](int top_k, int batch_size) {
    files.patch_config(Json{{"num_experts_per_tok", top_k}}.dump());
    return compute_min_cost(BenchCase(fmt::format("decode:{}:9", batch_size)), read_model_spec(files.get_directory()),
                            {}, {.dtype = DType::bf16});
  };
  constexpr double kExpertWeights = 3 * 24 * 136;
  for (const auto& [batch_size, unselected_count] : {std::pair{1, 3.0}, {2, 1.8}, {3, 1.08}}) {
    const Cost all = compute_decode_cost(5, batch_size);
    const Cost two = compute_decode_cost(2, batch_size);
    CHECK(std::abs(all.bytes - two.bytes - 2 * unselected_count * kExpertWeights) < 1e-6);
    CHECK(std::abs(all.flops - two.flops - 2 * 3 * batch_size * kExpertWeights) < 1e-6);
  }
}

TEST_CASE("a case's cost matches a closed-form calculation") {
  // Two layers: hidden size 64, 4 query heads and 2 KV heads of size 16, intermediate size 72, window 9.
  const ModelSpec spec = read_model_spec(TinyModel("phi3/window").get_directory());
  constexpr double kQkv = 128 * 64;
  constexpr double kRestOfLayer = 64 * 64 + 3 * 72 * 64;
  constexpr double kWeights = 2 * (kQkv + kRestOfLayer) + 150 * 64;
  constexpr double kCachedPerToken = 2 * 2 * 32;
  constexpr double kMultiplyAddsPerKey = 2 * 4 * 32;

  const Cost decode = compute_min_cost(BenchCase("decode:3:100"), spec, {}, {.dtype = DType::bf16});
  CHECK(decode.bytes == 2 * (kWeights + 3 * 9 * kCachedPerToken));
  CHECK(decode.flops == 2 * 3 * (kWeights + 9 * kMultiplyAddsPerKey));

  // After the last layer's QKV projection, only the last token is computed.
  const Cost prefill = compute_min_cost(BenchCase("prefill:1:10"), spec, {}, {.dtype = DType::f32});
  CHECK(prefill.bytes == 4 * (kWeights + 10 * kCachedPerToken));
  CHECK(prefill.flops == 2 * (kWeights + 9 * (2 * kQkv + kRestOfLayer) + (45 + 9) * kMultiplyAddsPerKey));

  CHECK(compute_roofline_seconds({.bytes = 6, .flops = 8}, {2, 4}) == 3);
  CHECK(compute_roofline_seconds({.bytes = 6, .flops = 8}, {2, 1}) == 8);
  const Cost mixed{.bytes = 6, .flops = 28, .int8_flops = 8, .four_bit_flops = 16};
  CHECK(compute_roofline_seconds(mixed, {2, 1, 4, 16}) == 4 + 2 + 1);
  CHECK(compute_roofline_seconds(mixed, {2, 1}) == 28);
}

TEST_CASE("attention's cost matches an enumeration of query-key pairs") {
  std::mt19937 random(6);
  const auto get_random_below = [&](int bound) { return static_cast<int>(random() % bound); };
  const Heads heads{.query_count = 6, .kv_count = 2, .group_size = 3, .key_size = 16, .value_size = 8};
  for (int iteration = 0; iteration < 200; ++iteration) {
    const int length = 1 + get_random_below(600);
    const std::array sequences{SequenceRows{.row_count = 1 + get_random_below(length), .length = length},
                               SequenceRows{.row_count = 1}};
    const int window = iteration % 3 == 1 ? 1 + get_random_below(300) : 0;
    const int budget = iteration % 3 == 2 ? 2 + get_random_below(4) : 0;
    double pairs = 0;
    std::set<int> keys;
    for (int query = length - sequences[0].row_count; query < length; ++query) {
      for (int key = 0; key <= query; ++key) {
        if ((window > 0 && query - key >= window) || (budget > 0 && query / 64 - key / 64 >= budget)) continue;
        ++pairs;
        keys.insert(key);
      }
    }
    const PagedAttentionOp op{
        .cache = {.heads = heads},
        .batch = {.sequences = sequences.data(), .sequence_count = 2},
        .mask = {window},
        .selected_pages = budget > 0 ? std::optional(SelectedPages{.budget = budget}) : std::nullopt};
    const Cost cost = compute_cost(op, DType::f16);
    CAPTURE(length, sequences[0].row_count, window, budget);
    CHECK(cost.flops == pairs * 6 * 2 * (16 + 8));
    // Sparse rows of one step may choose different pages.
    if (budget == 0 || sequences[0].row_count == 1) {
      CHECK(cost.bytes == static_cast<double>(keys.size() * 2 * (16 + 8) * 2));
    }
  }
}

TEST_CASE("decode reads the cache bytes of each attention variant") {
  // Two layers of 6 query heads and 3 KV heads of size 16.
  const auto attention_bytes = [](std::string_view variant, const char* bench_case) {
    const TinyModel files("llama/plain");
    files.patch_config(fmt::format(R"({{"attention_variant": {{"version": 1, {}}}}})", variant));
    const RunMode mode{.dtype = DType::bf16};
    double bytes = 0;
    for (const Cost& cost : DryRun(read_model_spec(files.get_directory()), {}, mode)
                                .compute_step_costs(plan_steps(BenchCase(bench_case), mode)[0])) {
      if (cost.category == CostCategory::attention) bytes += cost.bytes;
    }
    return bytes / 2;
  };
  constexpr double kUpProjectionElementCount = 2 * 48 * 20;
  CHECK(attention_bytes(R"("kind": "grouped", "kv_heads": 1)", "decode:1:500") == 2 * 500 * 32);
  CHECK(attention_bytes(R"("kind": "low_rank", "kv_rank": 20)", "decode:1:500") ==
        2 * (500 * 20 + kUpProjectionElementCount));
  CHECK(attention_bytes(R"("kind": "low_rank", "kv_rank": 20, "half_rank_from": 99)", "decode:1:500") ==
        2 * (500 * 10 + kUpProjectionElementCount));
  CHECK(attention_bytes(R"("kind": "linear")", "decode:1:500") == 4 * 3 * 16 * 32);
  CHECK(attention_bytes(R"("kind": "linear")", "decode:2:9") == 2 * 4 * 3 * 16 * 32);
}

TEST_CASE("a dry run counts the operations and collectives that the engine runs") {
  bool exact = false;
  for_each_model([&](const TinyModel& files, const ModelSpec& spec) {
    const LoadedModel model = load_simulated_shard(files, spec, exact = !exact);
    const RunMode mode = get_run_mode(model.get_rank());
    const DryRun dry(spec, model.get_rank().shard, mode);
    const Index longest = std::min<Index>(200, spec.max_context_length - 1);
    for (const char* phase : {"decode", "prefill"}) {
      const BenchCase bench_case(fmt::format("{}:5:{}-{}", phase, longest - 40, longest));
      if (bench_case.phase == Phase::prefill && spec.get_cache_layout().groups.specs.back().expiry_position > 0) {
        continue;
      }
      std::vector<std::string> counted;
      for (const DryRunStep& step : plan_steps(bench_case, mode)) {
        std::ranges::transform(dry.compute_step_costs(step), std::back_inserter(counted), format_cost);
      }
      CHECK(counted == record_engine_costs(model, bench_case));
    }
  });
}

TEST_CASE("predicted weight and KV bytes are the allocated ones") {
  for_each_model([](const TinyModel& files, const ModelSpec& spec) {
    const BenchCase bench_case(fmt::format("decode:3:{}", std::min<Index>(200, spec.max_context_length)));
    const EngineLimits limits = Engine(load_simulated_shard(files, spec), make_engine_config(bench_case)).get_limits();
    for (const int size : {1, 2, 5}) {
      // The page count of each of the three sequences' states depends on the size and the dtype.
      const Index state_page_count = spec.get_cache_layout({0, size}, DType::bf16).groups.get_state_page_count();
      const Index page_count = limits.page_count + 3 * (state_page_count - limits.cache_groups.get_state_page_count());
      Index max_weight_bytes = 0;
      Index max_cache_bytes = 0;
      for (Shard shard{0, size}; shard.rank < size; ++shard.rank) {
        const Rank rank{shard, std::make_unique<MeteredBackend>(DType::bf16), make_single_rank_communicator()};
        const auto& meter = dynamic_cast<const MeteredBackend&>(*rank.backend);
        static const RandomWeights kSource(DType::bf16);
        WeightLoader loader(kSource, rank);
        const Transformer transformer(spec, loader);
        Index slopes = 0;  // ALiBi slopes are allocated but are not weights.
        for (const DecoderLayerSpec& block : spec.layers) {
          if (block.attention.alibi) slopes += 4 * block.attention.heads.get_query_range(shard).size();
        }
        CHECK(meter.get_allocated_bytes() - slopes == spec.get_weight_bytes(shard, DType::bf16));
        max_weight_bytes = std::max(max_weight_bytes, meter.get_allocated_bytes() - slopes);

        const KvCacheStorage cache(*rank.backend, spec.get_cache_layout(shard, DType::bf16), page_count);
        max_cache_bytes = std::max(max_cache_bytes, std::ssize(cache.get_memory()));
      }
      const Prediction predicted = predict_scenario(spec, size, {{bench_case}, {.dtype = DType::bf16}});
      CHECK(predicted.weight_bytes == max_weight_bytes);
      CHECK(predicted.cases[0].kv_bytes == max_cache_bytes);
    }
  });
}

TEST_CASE("a layer has two all-reduces, which are 16-bit and padded on a GPU") {
  const ModelSpec spec = read_model_spec(TinyModel("llama/plain").get_directory());
  const BenchCase bench_case("decode:3:10");
  // The embedding, two per layer, and sampling.
  CHECK(list_collective_sizes(bench_case, spec, 2, {}) == std::vector<Index>{576, 576, 576, 576, 576, 24});
  CHECK(list_collective_sizes(bench_case, spec, 2, {true, DType::bf16}) ==
        std::vector<Index>{384, 384, 384, 384, 384, 32});
  CHECK(list_collective_sizes(bench_case, spec, 1, {}).empty());
  CHECK_THROWS_WITH(plan_steps(BenchCase("prefill:9999:999999999"), {}), ContainsSubstring("too many to model"));
}

}  // namespace
}  // namespace rankwise::testing
