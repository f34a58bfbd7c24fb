#include <catch2/catch_approx.hpp>
#include <map>

#include "cli/tiny_cli.hpp"
#include "core/json.hpp"
#include "perf/measure/trace.hpp"
#include "support/ranks.hpp"

namespace rankwise::testing {
namespace {

using Catch::Approx;

double sum_values(const Json& parts) {
  double sum = 0;
  for (const double part : parts) sum += part;
  return sum;
}

TEST_CASE("plan predicts 70B on 16 H100s over two hosts, and marks what it predicts") {
  const CommandLine command =
      make_rankwise_command({"plan", "benchmarks/shapes/llama-70b", "--hardware", "h100", "--hosts", "2"});
  const Json plan = Json::parse(run_and_get_output(command + CommandLine{"--json"}));
  const Json& sizes = plan.at("sizes");
  REQUIRE(sizes.size() == 5);
  CHECK(sizes[0]["cases"][0].at("fits") == false);
  CHECK(sizes[0]["cases"][0].at("predicted_ms").is_null());
  CHECK(sizes[4].at("tp_size") == 16);
  CHECK(sizes[4].at("hosts") == 2);
  CHECK(sum_values(sizes[4]["cases"][0].at("predicted_breakdown_ms")) ==
        Approx(sizes[4]["cases"][0]["predicted_ms"].get<double>()));
  CHECK(plan.at("recommended_tp_size") == plan.at("ranks").size());
  CHECK_THAT(run_and_get_output(command),
             ContainsSubstring("decode:1:1024, predicted") &&
                 ContainsSubstring(fmt::format("~{:.2f}", sizes[4]["cases"][0]["predicted_ms"].get<double>())));
}

TEST_CASE("plan recommends replicas for a GPU count, and a larger size for a tighter latency target") {
  const auto make_command = [](const char* max_latency) {
    return make_rankwise_command(
        {"plan", "benchmarks/shapes/llama-1b", "--hardware", "h100", "--gpu-count", "4", "--max-latency", max_latency});
  };
  const auto get_deployment = [&](const char* max_latency) {
    return Json::parse(run_and_get_output(make_command(max_latency) + CommandLine{"--json"})).at("deployment");
  };
  const Json relaxed = get_deployment("50").at("recommended");
  CHECK((relaxed.at("tp_size") == 1 && relaxed.at("replicas") == 4 && relaxed.at("batch_limit") == "step_size"));
  const Json tight = get_deployment("0.95").at("recommended");
  CHECK((tight.at("tp_size") > 1 && tight.at("predicted_ms") <= 0.95 && tight.at("batch_limit") == "latency"));
  CHECK_THAT(run_and_get_output(make_command("0.95")), ContainsSubstring("the latency target limits its batch"));
  CHECK_THAT(run_and_get_output(make_command("0.01")), ContainsSubstring("No size meets the latency target"));
}

TEST_CASE_METHOD(TinyCli, "an exported preset predicts as the preset does, for either all-reduce") {
  run_and_get_output(make_rankwise_command({"profile", "--preset", "H200", "-o", get_path("h200.json")}));
  const auto predict_all_reduce_ms = [&](const std::string& hardware, const char* kind) {
    const CommandLine flags{"--hardware", hardware, "--tp", "8", "--dtype", "bf16", "--all-reduce", kind, "--json"};
    const Json plan = Json::parse(run_and_get_output(make_command("plan", flags)));
    return plan["sizes"][0]["cases"][0].at("predicted_breakdown_ms").at("all_reduce").get<double>();
  };
  for (const std::string& hardware : {std::string("h200"), get_path("h200.json")}) {
    CHECK(predict_all_reduce_ms(hardware, "auto") == Approx(6 * 0.006));
    CHECK(predict_all_reduce_ms(hardware, "nccl") == Approx(6 * 0.017));
  }
  check_fails(make_rankwise_command({"profile", "--preset", "h2000"}), "is not one of h100");
  check_fails(make_command("plan", {"--hardware", "rtx4090", "--dtype", "bf16", "--all-reduce", "direct"}),
              "no times for the direct all-reduce");
  check_fails(make_command("plan", {"prefill:1:8", "--hardware", "h100", "--dtype", "bf16", "--gpu-count", "2"}),
              "needs a decode case");
}

TEST_CASE_METHOD(TinyCli, "bench --repeat keeps every run's samples, and reports the median run") {
  const std::string output =
      run_and_get_output(make_command("bench", {"decode:1:8", "--repeat", "3", "--tp", "2", "--no-limit", "--json"}));
  const Json line = Json::parse(output);
  std::vector<double> kept_ms;
  for (const Json& run : line.at("repeats")) {
    std::vector<double> samples = run.at("samples_ms");
    std::ranges::sort(samples);
    CHECK(run.at("ms") == samples.at(samples.size() / 2));
    if (run.at("discarded") == false) kept_ms.push_back(run["ms"]);
  }
  REQUIRE((kept_ms.size() >= 3 && line["repeats"].size() <= 6));
  std::ranges::sort(kept_ms);
  CHECK(line.at("ms") == kept_ms[kept_ms.size() / 2]);
  CHECK((line.at("ms_interval").at(0) <= line["ms"] && line["ms"] <= line["ms_interval"].at(1)));
}

TEST_CASE("plan advises the unchanged model, and shows each variant with its quality cost") {
  const auto make_command = [](const char* bench_case) {
    return make_rankwise_command({"plan", "benchmarks/shapes/llama-8b", bench_case, "--hardware", "h100", "--tp", "1"});
  };
  for (const auto& [bench_case, alternative, quality_cost, needs_uptraining] :
       {std::tuple("decode:1:1024", "MQA", "from 38 to 11,138", true),
        std::tuple("decode:32:32768", "linear", "from 38 to 2,063", true),
        std::tuple("decode:1:32768", "sparse GQA, 8 groups", "by 5%", false)}) {
    CAPTURE(bench_case);
    const Json recommendation =
        Json::parse(run_and_get_output(make_command(bench_case) + CommandLine{"--json"})).at("advice");
    CHECK(recommendation.at("choice") == "GQA, 8 groups");
    CHECK(recommendation.at("alternative").at("name") == alternative);
    CHECK(recommendation.at("alternative").at("needs_uptraining") == needs_uptraining);
    CHECK_THAT(recommendation.at("alternative").at("quality_cost").get<std::string>(), ContainsSubstring(quality_cost));
    for (const Json& variant : recommendation.at("variants")) {
      CHECK(variant.at("quality_cost").is_null() == (variant.at("how") == "as it is"));
    }
    CHECK_THAT(run_and_get_output(make_command(bench_case)),
               ContainsSubstring("> GQA, 8 groups") && ContainsSubstring("Recommended: keep the model unchanged") &&
                   ContainsSubstring(quality_cost));
  }
}

TEST_CASE_METHOD(TinyCli, "plan maps heads to ranks and describes each KV cache type") {
  const auto plan = [&](const char* changes) {
    patch_config(changes);
    return run_and_get_output(make_command("plan", {"--tp", "2"}));
  };
  CHECK_THAT(plan("{}"),
             ContainsSubstring("rank 0    ██ █· ··\nrank 1    ·· ·█ ██\n") && ContainsSubstring("1.33 times"));
  CHECK_THAT(plan(R"({"head_gates": [[1, 0, 0, 0, 1, 1], [0, 1, 1, 1, 1, 0]]})"),
             ContainsSubstring("layer 0   0· ·· 11\nlayer 1   ·0 01 1·\n") && ContainsSubstring("drop 5"));
  CHECK(Json::parse(run_and_get_output(make_command("plan", {"--tp", "2", "--json"})))["ranks"][1]["layers"][1] ==
        Json{{"q_head_ids", {3, 4}}, {"kv_head_ids", {1, 2}}});
  CHECK_THAT(plan(R"({"head_gates": null, "attention_variant": {"version": 1, "kind": "linear"}})"),
             ContainsSubstring("8.0 KiB") && ContainsSubstring("whatever its length"));
  CHECK_THAT(plan(R"({"attention_variant": {"kind": "low_rank", "kv_rank": 40}})"),
             ContainsSubstring("all 40 values") && ContainsSubstring("saves nothing from tp_size 3"));
}

TEST_CASE("plan describes layers that differ in heads") {
  const TinyModel model("gemma4/plain");
  const CommandLine plan = make_rankwise_command({"plan", model.get_directory(), "decode:1:64", "--tp", "2"});
  CHECK_THAT(run_and_get_output(plan), ContainsSubstring("6 query heads and 3 KV heads in each of 2 layers") &&
                                           ContainsSubstring("Layers 2 have other heads"));
  const Json layers = Json::parse(run_and_get_output(plan + CommandLine{"--json"}))["ranks"][1]["layers"];
  CHECK(layers[0]["kv_head_ids"].dump() == "[1,2]");
  CHECK(layers[2]["kv_head_ids"].dump() == "[0]");
}

TEST_CASE("plan reports a hybrid's KV bytes for its full layers, and state bytes for the others") {
  const TinyModel model("qwen3.5/plain");
  const CommandLine plan = make_rankwise_command({"plan", model.get_directory(), "--tp", "2", "--dtype", "f32"});
  CHECK_THAT(run_and_get_output(plan), ContainsSubstring("6 value heads and 2 key heads in each of 2 layers"));
  const Json rank = Json::parse(run_and_get_output(plan + CommandLine{"--json"}))["ranks"][1];
  CHECK(rank["q_heads"].dump() == "[2,4]");
  CHECK(rank["kv_bytes_per_token"] == 2 * 16 * 4);
  // Each of two layers has a tile of 16 by 16 floats for each of three heads, and one for its history.
  CHECK(rank["state_bytes_per_sequence"] == 2 * 4 * 1024);
}

TEST_CASE_METHOD(TinyCli, "plan rejects unsupported flags and cases") {
  check_fails(make_command("plan", {"--hardware", "h100"}), "pass --dtype bf16");
  check_fails(make_command("plan", {"--hardware", "h100", "--dtype", "f16", "--tp", "17", "--hosts", "2"}),
              "raise --hosts");
  check_fails(make_command("plan", {"--hosts", "2"}), "requires --hardware");
  check_fails(make_command("plan", {"--hardware", get_path("config.json")}), "not a usable profile");
  check_fails(make_command("plan", {"decode:1:1025"}), "exceeds the context");
  check_fails(make_command("plan", {"--tp", "0"}), "not a number from 1");
}

TEST_CASE_METHOD(TinyCli, "profile measures two ranks, and plan predicts from its file") {
  const CommandLine profile =
      make_rankwise_command({"profile", "--tp", "2", "--device", "cpu", "-o", get_path("profile.json")});
  CHECK_THAT(run_and_get_output(profile), ContainsSubstring("All-reduce among 2 ranks on 1 host"));
  check_fails(profile, "--force");
  const Json points = read_json(get_path("profile.json")).at("all_reduce").at(0).at("points");
  CHECK(points.back().at("bytes") == 16 << 20);
  CHECK(read_json(get_path("profile.json")).contains("int4_products"));
  const Json plan = Json::parse(run_and_get_output(
      make_command("plan", {"--hardware", get_path("profile.json"), "--tp", "1..3", "--dtype", "bf16", "--json"})));
  CHECK(plan["sizes"][0]["cases"][0].at("predicted_breakdown_ms").at("all_reduce") == 0);
  CHECK(plan["sizes"][2]["cases"][0].at("predicted_breakdown_ms").at("all_reduce") > 0);
}

TEST_CASE_METHOD(TinyCli, "bench's breakdown sums to its step time, and its memory matches plan") {
  const Json line =
      Json::parse(run_and_get_output(make_command("bench", {"decode:2:70", "--tp", "2", "--breakdown", "--json"})));
  const Json plan =
      Json::parse(run_and_get_output(make_command("plan", {"decode:2:70", "--tp", "2", "--dtype", "bf16", "--json"})));
  const Json& parts = line.at("breakdown_ms");
  CHECK(sum_values(parts) == Approx(line.at("ms").get<double>()));
  for (const char* part : {"products", "attention", "all_reduce", "waiting", "other"}) CHECK(parts.at(part) > 0);
  CHECK((line.at("p10_ms") <= line["ms"] && line["ms"] <= line.at("p90_ms")));
  CHECK(line.at("transport") == "MPI on one host");
  for (int index = 0; index < 2; ++index) {
    const Json& rank = line.at("ranks").at(index);
    CHECK(rank.at("weight_bytes") == plan["ranks"][index]["weight_bytes"]);
    CHECK(rank.at("kv_bytes") == plan["sizes"][0]["cases"][0]["kv_bytes"]);
    CHECK(rank.at("peak_memory_bytes") > rank["weight_bytes"]);
    CHECK(rank.at("busy_ms") > 0);
  }
}

TEST_CASE_METHOD(TinyCli, "a trace has a track for each rank, and changes no result") {
  const CommandLine generate = make_command("generate", {"--tokens", "1,2,3", "-n", "4", "--json", "--tp", "2"});
  const CommandLine traced = generate + CommandLine{"--trace", get_path("trace.json")};
  CHECK(run_and_get_output(traced) == run_and_get_output(generate));
  const Json trace = read_json(get_path("trace.json"));
  std::map<int, std::vector<Json>> collectives;
  std::map<int, double> ends;
  for (const Json& event : trace.at("traceEvents")) {
    if (event.at("ph") != "X") continue;
    const double start = event.at("ts");
    CHECK(start >= std::exchange(ends[event.at("tid")], start + event.at("dur").get<double>()) - 0.002);
    if (event.at("cat") == "all_reduce") collectives[event["tid"]].push_back(event);
  }
  // The start-up connection check, then in each step: the embedding, two per layer, and sampling.
  REQUIRE(collectives[1].size() == 1 + 4 * 6);
  REQUIRE(collectives[2].size() == 1 + 4 * 6);
  for (std::size_t i = 0; i < collectives[1].size(); ++i) {
    const Json& first = collectives[1][i];
    const Json expected_layers{nullptr, 0, 0, 1, 1, nullptr};
    CHECK(first["args"].value("step", Json()) == (i == 0 ? Json() : Json((i - 1) / 6)));
    CHECK(first["args"].value("layer", Json()) == (i == 0 ? Json() : expected_layers[(i - 1) % 6]));
    CHECK(collectives[2][i]["ts"] <= first["ts"].get<double>() + first["dur"].get<double>());
  }

  check_fails(traced, "--force");
  check_fails(traced + CommandLine{"-o", get_path("trace.json"), "--force"}, "the same file");
  check_fails(make_command("generate", {"--tokens", "999", "--trace", get_path("trace.json"), "--force"}), "999");
  CHECK(read_json(get_path("trace.json")) == trace);
}

TEST_CASE("a full trace keeps the latest operations") {
  const TemporaryDirectory directory;
  TraceRecorder trace(get_world(), 3);
  const auto backend = make_cpu_backend(DType::f32, 1);
  {
    const std::unique_ptr<Observer> observer = trace.make_observer(*backend);
    for (Index bytes = 1; bytes <= 10'000; ++bytes) observer->observe_collective(bytes, [] {});
  }
  OutputFile file(directory.get_path() / "trace.json", false);
  trace.write(&file);
  const Json written = read_json(directory.get_path() / "trace.json");
  std::vector<Index> kept;
  for (const Json& event : written.at("traceEvents")) {
    if (event.at("ph") == "X") kept.push_back(event["args"]["bytes"]);
  }
  CHECK(kept == std::vector<Index>{9998, 9999, 10'000});
}

}  // namespace
}  // namespace rankwise::testing
