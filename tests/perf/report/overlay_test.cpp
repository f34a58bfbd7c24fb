#include <regex>

#include "perf/sweep/sweep_fixture.hpp"

namespace rankwise::testing {
namespace {

/// Returns the color of the legend symbol that follows `name` in an SVG chart.
std::string find_legend_color(const std::string& svg, const std::string& name) {
  std::smatch match;
  REQUIRE(std::regex_search(svg, match, std::regex(">" + name + "</text>\n<path [^>]*stroke=\"(#\\w+)\"")));
  return match[1];
}

TEST_CASE_METHOD(SweepFixture, "results that rankwise 0.3.0 wrote load with every value") {
  const CommandLine command =
      make_rankwise_command({"report", "tests/data/perf", "-o", get_work_path("out"), "--json"});
  const Json loaded = Json::parse(run_and_get_output(command)).flatten();
  const Json stored = read_json("tests/data/perf/results.json").flatten();
  for (const auto& [pointer, value] : stored.items()) {
    CAPTURE(pointer);
    if (!pointer.starts_with("/verdicts")) CHECK(loaded.at(pointer) == value);
  }
  CHECK_THAT(parse_with_python(get_work_path("out/report.html"))["text"], ContainsSubstring("no confidence interval"));
}

TEST_CASE_METHOD(MockSweepFixture, "report reproduces the files of the sweep that it loads") {
  const Json plan =
      Json::parse(R"({"fail": {"3": "rankwise: error: out of memory"}, "overrides": {"2": [{"p90_ms": 99}]}})");
  run_and_get_output(make_hostfile_sweep_command({"--tp", "1..3", "--batch", "1", "--repeat", "2"}, plan));
  run_and_get_output(make_rankwise_command({"report", get_work_path("out"), "-o", get_work_path("copy")}));
  for (const std::filesystem::path& path : std::filesystem::directory_iterator(get_work_path("out"))) {
    CHECK(read_file(get_work_path("copy") / path.filename()) == read_file(path));
  }
}

TEST_CASE_METHOD(MockSweepFixture, "report overlays a sweep and a plan, and each keeps its color in every chart") {
  run_and_get_output(make_hostfile_sweep_command({"--tp", "1,2", "--batch", "1", "--context", "8"}));
  run_and_get_output(make_command("plan", {"decode:1:8", "decode:4:8", "--hardware", "h100", "--dtype", "bf16",
                                           "--report", get_work_path("plan")}));
  CHECK_THAT(parse_with_python(get_work_path("plan/report.html"))["text"],
             ContainsSubstring("Predicted tensor-parallel scaling") && ContainsSubstring("is predicted to run"));
  CHECK(read_json(get_work_path("plan/results.json"))["sizes"][3].at("status") == "predicted");

  run_and_get_output(make_rankwise_command({"report", get_work_path("out"), get_work_path("plan"), "--label", "<b>cpu",
                                            "--label", "gpu", "-o", get_work_path("both")}));
  const std::string svg = read_file(get_work_path("both/speed-up-decode-1-8.svg"));
  CHECK(find_legend_color(svg, "&lt;b&gt;cpu") != find_legend_color(svg, "gpu"));
  // Only the plan has the second case.
  for (const char* name : {"both/efficiency-decode-4-8.svg", "both/throughput-decode-4-8.svg"}) {
    CHECK(find_legend_color(read_file(get_work_path(name)), "gpu") == find_legend_color(svg, "gpu"));
  }
  CHECK_THAT(svg, ContainsSubstring("nothing was run") && !ContainsSubstring(">Speed-up</text>"));
  CHECK_THAT(parse_with_python(get_work_path("both/report.html"))["text"], ContainsSubstring("<b>cpu: At size 2"));
}

TEST_CASE_METHOD(SweepFixture, "report rejects an invalid results file, and names it") {
  std::filesystem::create_directory(get_work_path("in"));
  const CommandLine command = make_rankwise_command({"report", get_work_path("in"), "-o", get_work_path("out")});
  check_fails(command, "results.json");
  for (const auto& [pointer, value] : {std::pair{"/version", "2"},
                                       {"/verdicts", "{}"},
                                       {"/sizes", "[]"},
                                       {"/sizes/0/tp_size", "0"},
                                       {"/sizes/1/points", "[]"},
                                       {"/sizes/1/heads/0", "3"},
                                       {"/sizes/1/points/0/ms", "0"},
                                       {"/sizes/1/points/0/repeats", R"([{"ms": 1, "discarded": true}])"},
                                       {"/sizes/1/points/0/breakdown_ms/other", "1e300"}}) {
    CAPTURE(pointer);
    Json results = read_json("tests/data/perf/results.json");
    results[Json::json_pointer(pointer)] = Json::parse(value);
    write_file(get_work_path("in/results.json"), results.dump());
    check_fails(command, "in/results.json is not a usable results file");
  }
  check_fails(command + CommandLine{"--label", "a", "--label", "b"}, "give it once for each");
}

}  // namespace
}  // namespace rankwise::testing
