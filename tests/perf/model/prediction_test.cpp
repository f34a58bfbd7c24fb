#include <catch2/catch_approx.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "models/registry.hpp"
#include "perf/model/attention_recommendation.hpp"
#include "perf/model/capacity.hpp"
#include "support/tiny_model.hpp"

namespace rankwise::testing {
namespace {

using Catch::Approx;
using Catch::Matchers::ContainsSubstring;

Json read_shape_config(const std::string& name) { return read_json("benchmarks/shapes/" + name + "/config.json"); }

ModelSpec parse_spec(const Json& config) { return read_model_spec(Config(config, "config.json")); }

Scenario make_h100_scenario(const char* bench_case) {
  return {{BenchCase(bench_case)}, {true, DType::bf16}, load_profile("h100")};
}

/// A profile in which only weight reads take time: 1 byte per second over four cores.
HardwareProfile make_bandwidth_bound_profile() {
  constexpr double kInfiniteRate = 1e24;
  return {.memory_bytes = 1 << 30,
          .devices_per_host = 4,
          .gemm = {0, 1, kInfiniteRate},
          .attention = {0, kInfiniteRate, kInfiniteRate},
          .other = {0, kInfiniteRate},
          .all_reduce = {{2, 1, {{100, 1}, {1100, 3}, {2100, 4}}}}};
}

TEST_CASE("an all-reduce's time follows the curve, and grows with the ranks") {
  HardwareProfile profile = make_bandwidth_bound_profile();
  CHECK(profile.predict_all_reduce_seconds(8, 1) == 0);
  CHECK(profile.predict_all_reduce_seconds(8, 2) == 1);
  CHECK(profile.predict_all_reduce_seconds(600, 2) == Approx(2));
  CHECK(profile.predict_all_reduce_seconds(5100, 2) == Approx(7));
  CHECK(profile.predict_all_reduce_seconds(1100, 4) == Approx(1 * 2 + 2 * 1.5));

  profile.ranks_per_host = 2;
  CHECK(profile.get_host_count(5) == 3);
  CHECK_THROWS_WITH(profile.predict_all_reduce_seconds(8, 4), ContainsSubstring("no all-reduce times between hosts"));
  profile.all_reduce.push_back({4, 2, {{100, 50}, {200, 60}}});
  CHECK(profile.predict_all_reduce_seconds(8, 4) == 50);
  CHECK(profile.predict_all_reduce_seconds(8, 2) == 1);
}

TEST_CASE("a profile round-trips through its file, and an invalid key is named") {
  const TemporaryDirectory directory;
  const std::string path = directory.get_path() / "profile.json";
  const std::string text = serialize_profile(load_profile("a100"));
  write_file(path, "\xEF\xBB\xBF\r\n" + text);
  CHECK(serialize_profile(load_profile(path)) == text);

  for (const auto& [change, message] : std::initializer_list<std::pair<const char*, const char*>>{
           {R"({"version": 2})", "has version 2"},
           {R"({"format": null})", "lacks \"format\""},
           {R"({"dtype": "int4"})", "\"dtype\" should be"},
           {R"({"products": {"bytes_per_second": 0}})", "\"bytes_per_second\" to 0, which must be a number"},
           {R"({"attention": 3})", "must be an object"},
           {R"({"devices_per_host": 1.5})", "must be an integer"},
           {R"({"all_reduce": [{"ranks": 2, "hosts": 1, "points": []}]})", "two \"points\""}}) {
    Json corrupted = Json::parse(text);
    corrupted.merge_patch(Json::parse(change));
    write_file(path, corrupted.dump());
    CHECK_THROWS_WITH(load_profile(path), ContainsSubstring(message) && ContainsSubstring(path));
  }
  CHECK_THROWS_WITH(load_profile("h1000"), ContainsSubstring("neither a file nor a preset (h100, a100, h200"));
}

TEST_CASE("a quantized GEMM has its encoding's rates if the profile has them") {
  HardwareProfile original = load_profile("h100");
  original.gemm = {0, 1, 2};
  original.quantized_gemm[WeightEncoding::int4] = {1, 1, 8};
  const TemporaryDirectory directory;
  const std::string path = directory.get_path() / "profile.json";
  write_file(path, serialize_profile(original));
  const HardwareProfile profile = load_profile(path);
  const auto predict_seconds = [&](WeightEncoding encoding) {
    return profile.predict_seconds({.category = CostCategory::gemm, .flops = 16, .encoding = encoding}, 1);
  };
  CHECK(predict_seconds(WeightEncoding::dense) == 8);
  CHECK(predict_seconds(WeightEncoding::int8) == 8);
  CHECK(predict_seconds(WeightEncoding::int4) == 3);
  CHECK(predict_seconds(WeightEncoding::fp4_e2m1) == 3);
}

TEST_CASE("small messages within one host use the direct all-reduce, unless NCCL is selected") {
  HardwareProfile profile = make_bandwidth_bound_profile();
  CHECK_THROWS_WITH(profile.select_all_reduce(AllReduceKind::direct, 2), ContainsSubstring("no times for the direct"));
  profile.direct_all_reduce = {{4, 1, {{100, 0.25}, {400, 0.55}}}};
  CHECK(profile.predict_all_reduce_seconds(8, 2) == 0.25);
  CHECK(profile.predict_all_reduce_seconds(400, 4) == Approx(0.55));
  // Two ranks send a third of what four do, and accept messages of twice the size.
  CHECK(profile.predict_all_reduce_seconds(700, 2) == Approx(0.25 + 0.6 / 3));
  CHECK(profile.predict_all_reduce_seconds(1100, 2) == Approx(3));
  CHECK(profile.predict_all_reduce_seconds(8, 16) == 4);
  CHECK_THROWS_WITH(profile.select_all_reduce(AllReduceKind::direct, 16), ContainsSubstring("at most 8 ranks"));
  profile.select_all_reduce(AllReduceKind::nccl, 2);
  CHECK(profile.predict_all_reduce_seconds(8, 2) == 1);
}

TEST_CASE("presets are found in any spelling, and a decode step takes a little longer than reading the weights") {
  constexpr double kWeightGigabytes = 15.0;  // Llama 8B without its embedding, in bf16.
  const ModelSpec spec = parse_spec(read_shape_config("llama-8b"));
  for (const auto& [name, gigabytes_per_second] :
       {std::pair{"H200", 4800}, {"b200", 8000}, {"L40S", 864}, {"RTX 4090", 1008}, {"rtx-5090", 1792}}) {
    CAPTURE(name);
    const Scenario scenario{{BenchCase("decode:1:64")}, {true, DType::bf16}, load_profile(name)};
    const double seconds = predict_scenario(spec, 1, scenario).cases[0].seconds->get_total();
    CHECK(seconds > kWeightGigabytes / gigabytes_per_second);
    CHECK(seconds < 1.4 * kWeightGigabytes / gigabytes_per_second);
  }
}

TEST_CASE("a profile that rankwise 0.3.0 wrote loads unchanged") {
  const std::string path = "tests/data/perf/profile.json";
  CHECK(serialize_profile(load_profile(path)) == read_file(path));
}

TEST_CASE("a size that replicates KV heads loses to an equally fast one with more KV capacity") {
  const ModelSpec spec = parse_spec(read_shape_config("llama-70b"));
  Scenario scenario = make_h100_scenario("decode:1:1024");
  scenario.hardware->select_all_reduce(AllReduceKind::nccl, 8);
  std::vector<Prediction> sizes;
  for (const int size : {6, 7, 8}) sizes.push_back(predict_scenario(spec, size, scenario));
  const SizeRecommendation recommendation = recommend_tp_size(sizes);
  CHECK(recommendation.recommended->tp_size == 8);
  CHECK(recommendation.smaller_alternative == &sizes[1]);
  CHECK(2 * *sizes[1].page_capacity < *sizes[2].page_capacity);
}

TEST_CASE("a deployment has the largest batch within its latency target and its KV capacity") {
  const ModelSpec spec = parse_spec(read_shape_config("llama-1b"));
  Scenario scenario = make_h100_scenario("decode:1:1024");
  const auto predict_seconds = [&](Index batch_size) {
    const std::string name = fmt::format("decode:{}:1024", batch_size);
    return predict_scenario(spec, 2, make_h100_scenario(name.c_str())).cases[0].seconds->get_total();
  };
  const Deployment timed = predict_deployment(spec, 2, scenario, {5, 1.2e-3});
  CHECK((timed.replica_count == 2 && timed.limit == BatchLimit::latency));
  CHECK(predict_seconds(timed.batch_size) <= 1.2e-3);
  CHECK(predict_seconds(timed.batch_size + 1) > 1.2e-3);
  CHECK(timed.tokens_per_second == Approx(2.0 * timed.batch_size / predict_seconds(timed.batch_size)));

  CHECK(predict_deployment(spec, 2, scenario, {2}).limit == BatchLimit::step_size);
  const std::array too_slow{predict_deployment(spec, 2, scenario, {2, 1e-6})};
  CHECK(recommend_deployment(too_slow) == nullptr);

  scenario.kv_memory = 11 * 1024 * (16 * 4 * 2 * 64 * 2);  // 16 layers of 4 KV heads of size 64, for 11 sequences.
  const Deployment bounded = predict_deployment(spec, 2, scenario, {2});
  CHECK((bounded.batch_size == 11 && bounded.limit == BatchLimit::kv_capacity));
}

TEST_CASE("KV capacity breaks a tie in throughput between deployments") {
  const std::array<Deployment, 3> deployments{{{.tp_size = 1, .tokens_per_second = 100, .total_page_count = 10},
                                               {.tp_size = 2, .tokens_per_second = 95, .total_page_count = 20},
                                               {.tp_size = 4, .tokens_per_second = 80, .total_page_count = 30}}};
  CHECK(recommend_deployment(deployments)->tp_size == 2);
}

TEST_CASE("ranks with less work are predicted to wait for the rest") {
  // The hidden size is 48. Each of two ranks has 3 query heads and 2 KV heads of size 16. Their intermediate sizes are
  // 64 and 72, and their vocabulary shards 64 and 86.
  const ModelSpec spec = read_model_spec(TinyModel("llama/plain").get_directory());
  const auto seconds = [](int intermediate_size, int tokens) {
    return 2.0 * 4 * 48 * (2 * (160 + 3 * intermediate_size) + tokens);
  };
  const TimeBreakdown time =
      *predict_scenario(spec, 2, {{BenchCase("decode:1:5")}, {}, make_bandwidth_bound_profile()}).cases[0].seconds;
  CHECK(time.gemm == Approx((seconds(64, 64) + seconds(72, 86)) / 2));
  CHECK(time.waiting == Approx((seconds(72, 86) - seconds(64, 64)) / 2));
  CHECK(time.all_reduce == Approx(5 * (1 + 2 * 92 / 1000.0) + 1));
}

TEST_CASE("the h100 preset is within 10% of the step times measured on an H100") {
  struct Measured {
    const char* model;
    int shard_of;
    const char* bench_case;
    double ms;
  };
  // From the performance page of the docs. One rank of 8 ran alone, with a 2.25 µs empty kernel for each collective.
  for (const auto& [model, size, bench_case, ms] : {Measured{"llama-1b", 1, "decode:1:1024", 0.997},
                                                    {"llama-1b", 1, "decode:32:1024", 1.457},
                                                    {"llama-8b", 1, "decode:1:1024", 5.43},
                                                    {"llama-8b", 1, "decode:32:1024", 6.91},
                                                    {"llama-8b", 1, "decode:128:1024", 12.46},
                                                    {"llama-8b", 1, "decode:8:32768", 16.46},
                                                    {"llama-8b", 1, "prefill:1:4096", 102.8},
                                                    {"llama-8b", 8, "decode:1:1024", 1.22},
                                                    {"llama-8b", 8, "decode:32:1024", 1.47},
                                                    {"llama-8b", 8, "prefill:1:4096", 16.4}}) {
    Scenario scenario = make_h100_scenario(bench_case);
    scenario.hardware->direct_all_reduce.clear();
    scenario.hardware->all_reduce = {{8, 1, {{1, 2.25e-6}, {2, 2.25e-6}}}};
    CAPTURE(model, size, bench_case);
    CHECK(1e3 * predict_scenario(parse_spec(read_shape_config(model)), size, scenario).cases[0].seconds->get_total() ==
          Approx(ms).epsilon(0.1));
  }
}

TEST_CASE("the recommended size fits, and no larger one is much faster") {
  const ModelSpec spec = parse_spec(read_shape_config("llama-70b"));
  std::vector<Prediction> sizes;
  for (const int size : {1, 2, 8, 16}) {
    sizes.push_back(predict_scenario(spec, size, make_h100_scenario("decode:1:1024")));
  }
  CHECK_FALSE(sizes[0].fits_all_cases());
  CHECK(sizes[1].fits_all_cases());
  CHECK(recommend_tp_size(sizes).recommended->tp_size == 8);
  CHECK(recommend_tp_size(std::span(sizes).first(1)).recommended == nullptr);
  // With more ranks than KV heads, the page size stops shrinking.
  CHECK(sizes[3].page_bytes == sizes[2].page_bytes);

  Scenario bounded = make_h100_scenario("decode:2:1000");
  bounded.kv_memory = 32 * sizes[2].page_bytes;
  CHECK(predict_scenario(spec, 8, bounded).fits_all_cases());
  --*bounded.kv_memory;
  CHECK_FALSE(predict_scenario(spec, 8, bounded).fits_all_cases());
}

TEST_CASE("the alternative variant follows the context, the memory and the need for accuracy") {
  const auto get_alternative = [](const char* model, int tp_size, const char* bench_case, bool needs_accuracy) {
    const AttentionRecommendation recommendation =
        recommend_attention(read_shape_config(model), parse_spec(read_shape_config(model)), tp_size,
                            make_h100_scenario(bench_case), needs_accuracy);
    return recommendation.alternative_index ? recommendation.variants[*recommendation.alternative_index].command
                                            : "none";
  };
  CHECK(get_alternative("llama-8b", 1, "decode:1:32768", false) == "--sparse-budget 8192");
  CHECK(get_alternative("llama-8b", 1, "decode:32:32768", false) == "convert --attention linear");
  CHECK(get_alternative("phi3-mini", 1, "decode:64:4096", false) == "convert --kv-heads 8");
  CHECK(get_alternative("phi3-mini", 1, "decode:1:1024", true) == "none");
  CHECK(get_alternative("phi3-mini", 1, "decode:1:1024", false) == "convert --kv-heads 1");
  CHECK(get_alternative("llama-8b", 8, "decode:1:1024", false) == "none");
}

TEST_CASE("a latent saves nothing once a rank's keys and values are as small") {
  Json config = read_shape_config("llama-8b");  // 8 KV heads of 256 values.
  CHECK_FALSE(compute_latent_cache_saving(parse_spec(config), 1));
  config["attention_variant"] = {{"version", 1}, {"kind", "low_rank"}, {"kv_rank", 512}};
  CHECK(compute_latent_cache_saving(parse_spec(config), 2)->uncompressed_value_count == 1024);
  CHECK(compute_latent_cache_saving(parse_spec(config), 2)->break_even_tp_size == 4);
  config["attention_variant"]["kv_rank"] = 128;
  CHECK_FALSE(compute_latent_cache_saving(parse_spec(config), 2)->break_even_tp_size);

  // Six heads with keys of 16 + 8 values and values of 24, and a latent of 32 + 8.
  Json mla = read_json("tests/data/variants/mla/v3.json").at("config");
  CHECK(compute_latent_cache_saving(parse_spec(mla), 2)->latent_value_count == 40);
  CHECK(compute_latent_cache_saving(parse_spec(mla), 2)->uncompressed_value_count == 3 * 48);
  mla["kv_lora_rank"] = 96;
  CHECK(compute_latent_cache_saving(parse_spec(mla), 2)->break_even_tp_size == 3);
}

}  // namespace
}  // namespace rankwise::testing
