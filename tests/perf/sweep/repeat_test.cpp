#include "perf/sweep/sweep_fixture.hpp"

namespace rankwise::testing {
namespace {

/// Returns the tp_size of each launch of `bench`, in order.
std::vector<int> list_bench_sizes(const std::vector<Json>& launches) {
  std::vector<int> sizes;
  for (const Json& launch : launches) {
    if (launch.at("command").get<std::string>().contains(" bench ")) sizes.push_back(launch.at("size"));
  }
  return sizes;
}

TEST_CASE_METHOD(MockSweepFixture, "sizes run in three interleaved rounds by default, which give an interval") {
  const Json plan = Json::parse(R"({"overrides": {"2": [{"ms": 10.1}, {"ms": 9.9}, {"ms": 10}]}})");
  const std::string output = run_and_get_output(
      make_mock_environment(plan) + make_command("scale", {"--tp", "1,2", "--batch", "1", "-o", get_work_path("out"),
                                                           "--hostfile", get_work_path("hosts,1")}));
  CHECK(list_bench_sizes(take_launches()) == std::vector{2, 1, 2, 1, 2, 1});
  const Json point = read_sizes().at(1).at("points").at(0);
  CHECK(point.at("speed_up") == 1.7);
  CHECK(point.at("repeats").size() == 3);
  // The relative standard deviation is 1%, so the margin is 4.303% / sqrt(3), or 0.042.
  CHECK_THAT(output, ContainsSubstring("95% interval 1.66-1.74") && ContainsSubstring("The fastest size is 2."));
  CHECK(parse_with_python(get_work_path("out/results.csv")).at(2).at("speed_up_low") ==
        point.at("speed_up_interval")[0].dump());
}

TEST_CASE_METHOD(MockSweepFixture, "a noisy or impossible point is measured again, and marked if it stays so") {
  const Json plan = Json::parse(R"({"overrides": {
      "1": [{"ms": 99, "cpu_wait_fraction": 0.5}, {}], "2": [{"limit_ms": 11}], "4": [{"p90_ms": 50}]}})");
  const std::string output =
      run_and_get_output(make_hostfile_sweep_command({"--tp", "1..4", "--batch", "1", "--repeat", "2"}, plan));
  CHECK(list_bench_sizes(take_launches()) == std::vector{4, 3, 2, 1, 4, 3, 2, 1, 4, 2, 1, 4, 2});
  const Json sizes = read_sizes();
  CHECK(sizes[0]["points"][0].at("ms") == 17);
  CHECK(sizes[0]["points"][0].at("repeats").at(0).at("discarded") == true);
  CHECK_FALSE(sizes[0]["points"][0].contains("warning"));
  CHECK(sizes[1]["points"][0].at("warning") == "above_roofline");
  CHECK(sizes[3]["points"][0].at("warning") == "unsteady_steps");
  CHECK_THAT(output, ContainsSubstring("\n2‡") && ContainsSubstring("\n4‡") && !ContainsSubstring("1‡") &&
                         ContainsSubstring("too noisy") && !ContainsSubstring("limited by"));
}

TEST_CASE_METHOD(MockSweepFixture, "--vary interleaves the values of a flag, and compares them") {
  const std::string output = run_and_get_output(
      make_hostfile_sweep_command({"--tp", "1,2", "--batch", "1", "--repeat", "2", "--vary", "exact"}));
  std::vector<Json> launches = take_launches();
  std::erase_if(launches, [](const Json& launch) { return launch["command"].get<std::string>().contains(" logits "); });
  CHECK(list_bench_sizes(launches) == std::vector{2, 2, 1, 1, 2, 2, 1, 1});
  for (std::size_t index = 0; index < launches.size(); ++index) {
    CHECK(launches[index]["command"].get<std::string>().contains("--exact") == (index % 2 == 1));
  }
  CHECK_THAT(output, ContainsSubstring("At size 2, exact=on takes 1.60× the time of exact=off"));
  const Json exact = read_json(get_work_path("out/results.json")).at("comparisons").at(0);
  CHECK(exact.at("label") == "exact=on");
  CHECK(exact["sizes"][1]["points"][0].at("speed_up") == 29.0 / 16);
  CHECK(exact["sizes"][1].at("max_logit_difference") == 0.25);
}

TEST_CASE_METHOD(MockSweepFixture, "--vary rejects what it cannot vary before it runs anything") {
  for (const auto& [text, message] : {std::pair{"colour=red,blue", "not a runtime flag"},
                                      {"dtype=f32", "needs 2 to 7 values"},
                                      {"dtype=f32,f32", "repeats dtype=f32"},
                                      {"dtype=f32,f64", "invalid value"},
                                      {"exact=1,0", "takes no value"},
                                      {"device=cpu,cuda", "both given and varied"}}) {
    check_fails(make_scale_command({"--tp", "1", "--vary", text}), message);
  }
}

}  // namespace
}  // namespace rankwise::testing
