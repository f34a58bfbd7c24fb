#include <catch2/catch_approx.hpp>

#include "models/registry.hpp"
#include "perf/sweep/comparison_variants.hpp"
#include "perf/sweep/sweep_fixture.hpp"

namespace rankwise::testing {
namespace {

class ComparisonFixture : public SweepFixture {
 protected:
  ComparisonFixture() {
    std::filesystem::create_directory(get_work_path("scratch"));
    write_file(get_work_path("text"), read_file("tests/data/hub/text.txt").substr(0, 300));
  }

  CommandLine make_compare_command(const CommandLine& flags) const {
    return make_command("compare", CommandLine{get_work_path("text"), "--context", "192", "--dtype", "f32", "--scratch",
                                               get_work_path("scratch")} +
                                       flags);
  }
  double measure_perplexity(const std::string& model) const {
    const CommandLine flags{
        get_work_path("text"), "--max-context", "192", "--json", "--device", "cpu", "--dtype", "f32"};
    return Json::parse(run_and_get_output(make_rankwise_command({"perplexity", model}) + flags)).at("perplexity");
  }
  bool is_scratch_empty() const { return std::filesystem::is_empty(get_work_path("scratch")); }
};

TEST_CASE("the default variants suit the model and the context") {
  const TinyModel model("llama/plain");
  model.patch_config(R"({"num_key_value_heads": 6, "hidden_size": 96, "head_dim": 16})");
  CommandLine names;
  const CommandLine kinds{"gqa", "mqa", "low-rank", "sparse", "linear", "gqa:3"};
  for (const auto& variant : perf::select_variants(kinds, read_model_spec(model.get_directory()), 1000)) {
    names.push_back(variant.name);
  }
  CHECK(names ==
        CommandLine{"original", "gqa:3", "gqa:2", "mqa", "low-rank:48", "low-rank:24", "sparse:192", "linear"});
}

TEST_CASE_METHOD(ComparisonFixture,
                 "compare reports what each variant's own commands give, and why one is unsupported") {
  const std::string added = get_work_path("<b>&'.svg");
  write_file(get_work_path("sample"), "Another text altogether, which the model reads only for its activations.");
  run_and_get_output(make_rankwise_command(
      {"convert", get_directory(), "-o", added, "--kv-rank", "8", "--calibration", get_work_path("sample")}));
  const std::vector<Json> lines = parse_json_lines(run_and_get_output(
      make_compare_command({"--variants", "gqa:2,mqa,low-rank:8,sparse:128,linear", "--add", added, "--calibration",
                            get_work_path("sample"), "--json", "--chart", get_work_path("chart.svg")})));
  REQUIRE(lines.size() == 7);
  const auto perplexity = [&](int line) { return lines[line].at("perplexity").get<double>(); };

  CHECK(perplexity(0) == measure_perplexity(get_directory()));
  CHECK(lines[0].at("tokens_per_second") > 0);
  CHECK_THAT(lines[1].at("reason"), ContainsSubstring("does not divide"));
  CHECK(3 * lines[2].at("kv_bytes").get<Index>() == lines[0].at("kv_bytes"));
  CHECK(perplexity(3) == measure_perplexity(added));
  CHECK(perplexity(6) == perplexity(3));
  for (const int changed : {2, 3, 4, 5}) CHECK(perplexity(changed) != perplexity(0));
  CHECK_THAT(parse_with_python(get_work_path("chart.svg"))["text"],
             ContainsSubstring("<b>&'.svg") && ContainsSubstring("refused"));
  CHECK(is_scratch_empty());
}

TEST_CASE_METHOD(ComparisonFixture, "compare runs on several ranks") {
  const Json line =
      Json::parse(run_and_get_output(make_compare_command({"--variants", "original", "--tp", "2", "--json"})));
  CHECK(line.at("perplexity").get<double>() == Catch::Approx(measure_perplexity(get_directory())).epsilon(1e-4));
  // Each of the two ranks holds two of the three KV heads.
  const Json plan = Json::parse(run_and_get_output(make_command("plan", {"--dtype", "f32", "--json"})));
  CHECK(line.at("kv_bytes") == 192 * plan["ranks"][0]["kv_bytes_per_token"].get<Index>() * 4 / 3);
}

TEST_CASE_METHOD(ComparisonFixture, "an interrupted comparison leaves no temporary files") {
  check_fails(
      make_signaling_command("TERM", "scratch/*/model*",
                             make_compare_command({"--variants", "mqa,linear", "--chart", get_work_path("c.svg")})),
      "interrupted");
  CHECK(is_scratch_empty());
  CHECK_FALSE(std::filesystem::exists(get_work_path("c.svg")));
}

TEST_CASE_METHOD(ComparisonFixture, "compare rejects bad input before it runs anything") {
  write_file(get_work_path("overlap"),
             "Some other words. " + read_file(get_work_path("text")).substr(37, 200) + " And more of them.");
  write_file(get_work_path("other"), "Some other words.");
  check_fails(make_compare_command({"--calibration", get_work_path("text")}), "calibrate on another text");
  check_fails(make_compare_command({"--calibration", get_work_path("overlap")}), "calibrate on another text");
  check_fails(make_compare_command({"--calibration", get_work_path("other"), "--variants", "mqa"}),
              "is for the low-rank variants");
  check_fails(make_compare_command({"--variants", "gqa:0"}), "not a variant");
  check_fails(make_compare_command({"--sparse-budget", "128"}), "sparse:BUDGET");
  check_fails(make_compare_command({"--max-context", "100"}), "past the context");
  check_fails(make_compare_command({"--add", get_work_path("absent")}), "absent");
  check_fails(make_compare_command({"--chart", get_work_path("other")}), "pass --force");
}

}  // namespace
}  // namespace rankwise::testing
