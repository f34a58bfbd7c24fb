#include <catch2/catch_approx.hpp>

#include "perf/sweep/sweep_fixture.hpp"

namespace rankwise::testing {
namespace {

namespace fs = std::filesystem;
using Catch::Approx;

TEST_CASE_METHOD(MockSweepFixture, "a sweep on this host measures every size, and --exact gives each the same logits") {
  fs::remove(get_path("model.safetensors"));
  const std::string table = run_and_get_output(
      make_scale_command({"--tp", "1,3", "--batch", "2", "--context", "8", "--random-weights", "--exact"}));
  CHECK_THAT(table, ContainsSubstring("decode:2:8") && ContainsSubstring("1.00×"));

  const Json three = read_sizes().at(1);
  const Json step = three.at("points").at(0);
  CHECK(three.at("max_logit_difference") == 0);
  CHECK(step.at("speed_up") == read_sizes()[0]["points"][0]["ms"].get<double>() / step["ms"].get<double>());
  CHECK(step.at("first_token_ms") == three["points"][1]["ms"]);
  CHECK(step.at("breakdown_ms").at("all_reduce") > 0);
  CHECK(step.at("ranks").size() == 3);
  CHECK_THAT(read_file("/proc/cpuinfo"), ContainsSubstring(step["ranks"][0].at("cpu_model")));
  CHECK(step.at("repeats").at(0).at("samples_ms").size() >= 3);
  CHECK(step["ranks"][0].at("threads") == read_sizes()[0]["points"][0]["ranks"][0]["threads"]);
  for (const char* name : {"speed-up-8.svg", "time-decode-2-8.svg", "memory-prefill-1-8.svg", "heads.svg"}) {
    CHECK_THAT(read_file(get_work_path("out/report.html")), ContainsSubstring(read_file(get_work_path("out/") + name)));
  }
  CHECK_FALSE(fs::exists(get_work_path("out.partial")));
  check_fails(make_scale_command({"--tp", "1", "--random-weights"}), "pass --force");
}

TEST_CASE_METHOD(MockSweepFixture, "a hostfile's sweep starts mpirun for each size, with the same flags and threads") {
  run_and_get_output(CommandLine{"env", "HF_TOKEN=secret", "NCCL_HOSTID=one"} +
                     make_hostfile_sweep_command(
                         {"--tp", "4,1..2", "--batch", "1", "--dtype", "bf16", "--no-graphs", "--exact=false"}));
  const std::vector<Json> runs = take_launches();
  REQUIRE(runs.size() == 6);
  for (std::size_t i = 0; i < runs.size(); ++i) {
    const std::string arguments = runs[i]["command"];
    CHECK(runs[i]["hosts"] == "localhost slots=8\n");
    CHECK_THAT(arguments, ContainsSubstring(fmt::format("--bind-to none -np {} --hostfile", 4 >> (i / 2))));
    CHECK_THAT(arguments,
               ContainsSubstring("-x HF_TOKEN") && !ContainsSubstring("secret") && !ContainsSubstring("HOSTID"));
    CHECK_THAT(arguments, ContainsSubstring("--dtype=bf16 --device=cpu --no-graphs") && !ContainsSubstring("--exact"));
    CHECK(arguments.contains("--threads=2") == (i >= 1));
  }

  // From the mock's formula, steps take 17, 10 and 8 ms.
  const Json four = read_sizes().at(2);
  CHECK(four["points"][0]["speed_up"] == 17.0 / 8);
  CHECK(four["points"][0]["efficiency"] == 17.0 / 32);
  CHECK(four["points"][0]["tokens_per_second"] == 125);
  CHECK(four["points"][0]["imbalance"] == 2);
  CHECK(four["max_logit_difference"] == 0.75);
  CHECK(four["kv_replication"].get<double>() == Approx(5.0 / 3));  // Ranks hold KV heads 0, 0-1, 1 and 2.
  CHECK(four["heads"][1] == Json::parse(R"({"q_heads": [1, 3], "kv_heads": [0, 2]})"));
  CHECK(parse_with_python(get_work_path("out/results.csv")).at(4).at("all_reduce_ms") == "3.0");
}

TEST_CASE_METHOD(MockSweepFixture, "in a Slurm allocation, ranks fill one node before the next") {
  const CommandLine slurm =
      make_mock_environment() + CommandLine{"SLURM_JOB_ID=7", "SLURM_NTASKS=8", "SLURM_JOB_NUM_NODES=2"};
  run_and_get_output(slurm + CommandLine{"SLURM_MPI_TYPE=pmix", "SLURM_CPUS_PER_TASK=3"} +
                     make_scale_command({"--tp", "4,5"}));
  const std::vector<Json> runs = take_launches();
  CHECK_THAT(runs.front()["command"], ContainsSubstring("srun --mpi=pmix --ntasks=5 --nodes=2 --cpus-per-task=3"));
  CHECK_THAT(runs.back()["command"], ContainsSubstring("srun --mpi=pmix --ntasks=4 --nodes=1"));

  run_and_get_output(slurm + make_scale_command({"--tp", "2", "--force"}));
  CHECK_THAT(take_launches().front()["command"], ContainsSubstring("mpirun --allow-run-as-root --bind-to none -np 2"));
  check_fails(slurm + CommandLine{"SLURM_GPUS_PER_TASK=1"} + make_scale_command({"--tp", "2", "--force"}),
              "--gpus-per-node");
}

TEST_CASE_METHOD(MockSweepFixture,
                 "sizes and cases that fail keep their reasons, and the rest relate to those that ran") {
  const Json plan{{"cores", 4},
                  {"fail",
                   {{"1", "rankwise: error: too little memory"},
                    {"2 decode:16:512", "rankwise: error: no room"},
                    {"9", "----------\nnot enough\nslots\n----------\nmore words"}}}};
  const std::string table = run_and_get_output(make_hostfile_sweep_command({"--tp", "1,2,4,8,9"}, plan));
  CHECK_THAT(table, ContainsSubstring("failed: too little memory") && ContainsSubstring("\n8†") &&
                        !ContainsSubstring("4†") && ContainsSubstring("At size 4,"));
  const Json found = read_sizes();
  CHECK(found[0]["failure"] == "too little memory");
  CHECK(found[1]["points"][1]["failure"] == "no room");
  CHECK(found[1]["points"][2]["status"] == "measured");
  CHECK(found[2]["points"][0]["baseline_tp_size"] == 2);
  CHECK(found[2]["points"][0]["efficiency"] == 10.0 / 8 / 2);
  CHECK(found[2]["points"][1]["baseline_tp_size"] == 4);
  CHECK(found[2]["max_logit_difference"] == 0.5);
  CHECK(found[4]["failure"] == "ended with status 1: not enough slots");
  CHECK(parse_with_python(get_work_path("out/results.csv")).size() == 15);

  fs::remove_all(get_work_path("out"));
  check_fails(make_hostfile_sweep_command({"--tp", "1,9"}, plan), "no size ran: too little memory");
  CHECK_FALSE((fs::exists(get_work_path("out")) || fs::exists(get_work_path("out.partial"))));
}

TEST_CASE_METHOD(MockSweepFixture, "an interrupted sweep resumes, and only with its own settings") {
  check_fails(make_signaling_command("INT", "hanging", make_hostfile_sweep_command({"--tp", "1,2,4"}, {{"hang", 1}})),
              "interrupted");
  CHECK_FALSE(fs::exists(get_work_path("out")));
  take_launches();
  check_fails(make_hostfile_sweep_command({"--tp", "1,2,4", "--dtype", "f16", "--force"}), "differs in its flags");
  check_fails(make_hostfile_sweep_command({"--tp", "1,2"}), "differs in its sizes");

  run_and_get_output(make_hostfile_sweep_command({"--tp", "1,2,4"}));
  for (const Json& run : take_launches()) {
    CHECK_THAT(run["command"], ContainsSubstring("-np 1 ") && ContainsSubstring("--threads=2"));
  }
  CHECK(read_sizes()[2]["points"][0]["speed_up"] == 17.0 / 8);
  CHECK(read_sizes()[2]["max_logit_difference"] == 0.75);
  CHECK_FALSE(fs::exists(get_work_path("out.partial")));
}

TEST_CASE_METHOD(MockSweepFixture, "Ctrl-C leaves no rank behind") {
  // It comes while size 3 writes its logits, or soon after.
  check_fails(make_signaling_command("INT", "out.partial/logits*",
                                     make_scale_command({"--tp", "2,3", "--batch", "1", "--context", "2"})),
              "interrupted");
  CHECK_FALSE(fs::exists(get_work_path("out.rankwise-partial")));
}

TEST_CASE_METHOD(MockSweepFixture, "a projection adds modeled all-reduces to a single rank's time, and is marked") {
  const std::string table = run_and_get_output(
      make_hostfile_sweep_command({"--tp", "1", "--batch", "1", "--project", "8", "--hardware", "h100"}));
  CHECK_THAT(take_launches().back()["command"], ContainsSubstring("-np 1 ") && ContainsSubstring("--shard-of=8"));
  CHECK_THAT(table, ContainsSubstring("\n8*") && ContainsSubstring("is projected to run"));

  // The direct all-reduce takes 6 µs for a small message, and NCCL 17. The embedding, each half of a layer and sampling
  // have one each.
  const int layers = read_json(get_path("config.json")).at("num_hidden_layers");
  const Json step = read_sizes().at(1).at("points").at(0);
  CHECK(step["status"] == "projected");
  CHECK(step["ms"].get<double>() == Approx(3 + 0.006 * (2 * layers + 2)));
  CHECK(step["p10_ms"].is_null());
  CHECK_THAT(read_file(get_work_path("out/time-decode-1-512.svg")), ContainsSubstring("stroke-dasharray"));

  run_and_get_output(make_hostfile_sweep_command(
      {"--tp", "1", "--project", "8", "--hardware", "h100", "--vary", "all-reduce=nccl,direct", "--force"}));
  CHECK_THAT(take_launches().back()["command"],
             ContainsSubstring("--all-reduce=nccl") && !ContainsSubstring("=direct"));
  const Json results = read_json(get_work_path("out/results.json"));
  CHECK(results["sizes"][1]["points"][0]["ms"].get<double>() == Approx(3 + 0.017 * (2 * layers + 2)));
  CHECK(results["comparisons"][0]["sizes"][1]["points"][0]["ms"] == step["ms"]);

  run_and_get_output(make_hostfile_sweep_command({"--tp", "1,2", "--project", "--hardware", "h100", "--force"}));
  CHECK(read_sizes().at(0)["status"] == "measured");
  CHECK(read_sizes().at(1)["status"] == "projected");
}

TEST_CASE_METHOD(MockSweepFixture, "a model's path and a failure's text stay text") {
  const std::string name = "=1+1 <script>x</script> \"a\",'b' $(touch ran) &amp;";
  const std::string model = name + "\n\xFF\x1B";
  const std::string reason = "@SUM(1) </td><img src=x onerror=y> ]]>";
  fs::create_directories(fs::path(get_work_path(model)).parent_path());
  fs::copy(get_directory(), get_work_path(model));
  const std::string table =
      run_and_get_output(CommandLine{"env", "-C", get_work_path("")} +
                         make_mock_environment({{"fail", {{"2", "rankwise: error: " + reason + "\x1B[2J"}}}}) +
                         make_rankwise_command({"scale", model, "--tp", "1,2", "-o", "out", "--hostfile", "hosts,1"}));
  CHECK_THAT(table, ContainsSubstring(reason) && !ContainsSubstring("\x1B"));
  CHECK_FALSE(fs::exists(get_work_path("ran")));

  const Json page = parse_with_python(get_work_path("out/report.html"));
  CHECK_THAT(page["text"], ContainsSubstring(name) && ContainsSubstring(reason) && ContainsSubstring("<i>node</i>"));
  for (const char* tag : {"script", "img", "i", "link"}) CHECK(std::ranges::count(page["tags"], Json(tag)) == 0);
  for (const char* key : {"src", "href"}) CHECK(std::ranges::count(page["attributes"], Json(key)) == 0);
  const Json last_row = parse_with_python(get_work_path("out/results.csv")).back();
  CHECK(last_row["model"] == "'" + name + " \uFFFD\uFFFD");
  CHECK(last_row["failure"] == "'" + reason + "\uFFFD[2J");
  CHECK(read_sizes().size() == 2);
}

TEST_CASE_METHOD(MockSweepFixture, "scale rejects bad input before it runs anything") {
  for (const char* list : {"0", "1,,2", "2..", "x", "1..99999"}) {
    check_fails(make_scale_command({"--tp", list}), "not a number");
  }
  check_fails(make_scale_command({"--tp", "4..2"}), "smaller end first");
  check_fails(make_scale_command({"--tp", "1..200"}), "over 128 values");
  check_fails(make_scale_command({"--tp", "1", "--context", "1025"}), "from 1 to 1024");
  check_fails(make_scale_command({"--tp", "1", "--project", "4"}), "--hardware");
  check_fails(make_scale_command({"--tp", "1", "--hostfile", get_work_path("absent")}), "cannot open");
  check_fails(make_mpirun_command(2) + make_scale_command({"--tp", "1,2"}), "starts its own ranks");

  fs::create_directory(get_work_path("out.partial"));
  write_file(get_work_path("out.partial/notes"), "mine");
  check_fails(make_scale_command({"--tp", "1", "--force"}), "is not an unfinished sweep");
  CHECK(read_file(get_work_path("out.partial/notes")) == "mine");
}

}  // namespace
}  // namespace rankwise::testing
