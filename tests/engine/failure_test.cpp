#include <sys/stat.h>

#include <catch2/generators/catch_generators.hpp>

#include "cli/tiny_cli.hpp"
#include "engine/background_job.hpp"

namespace rankwise::testing {
namespace {

using namespace std::chrono_literals;

constexpr std::chrono::seconds kStartupTimeout = 60s;
constexpr std::chrono::seconds kExitTimeout = 10s;

class FailureFixture : public TinyCli {
 protected:
  CommandLine make_generate_command(const CommandLine& arguments = {}) const {
    return make_command("generate", CommandLine{"--tokens", "1,2", "-n", "4"} + arguments);
  }

  /// Starts three ranks on minutes of decoding, and waits for their first output.
  std::unique_ptr<BackgroundJob> start_decoding(bool under_mpirun, const CommandLine& arguments = {}) const {
    std::string prompts;
    for (int i = 0; i < 5000; ++i) prompts += "a\n";
    const CommandLine command_line = make_command(
        "generate",
        CommandLine{"--prompts", create_file("prompts", prompts), "-n", "1000", "--ignore-eos"} + arguments);
    auto job = std::make_unique<BackgroundJob>(under_mpirun ? make_mpirun_command(3) + command_line
                                                            : command_line + CommandLine{"--tp", "3"});
    wait_until(kStartupTimeout, [&] { return !job->read_stdout().empty(); });
    return job;
  }

  static CommandLine make_mpmd_command(const CommandLine& first, const CommandLine& second) {
    return make_mpirun_command(1) + first + CommandLine{":", "-np", "1"} + second;
  }
};

TEST_CASE_METHOD(FailureFixture, "a killed rank ends the job, and is named with its signal") {
  const auto job = start_decoding(GENERATE(true, false));
  job->signal_rank(1, SIGKILL);
  CHECK(job->wait_for_exit(kExitTimeout) == 128 + SIGKILL);
  CHECK_THAT(job->read_stderr(), ContainsSubstring("rank 1 ") && ContainsSubstring("signal 9"));
}

TEST_CASE_METHOD(FailureFixture, "a stopped rank ends the job after the timeout, and is named") {
  const auto [under_mpirun, rank] = GENERATE(std::pair(true, 1), std::pair(false, 0));
  const auto job = start_decoding(under_mpirun, {"--timeout", "3"});
  job->signal_rank(rank, SIGSTOP);
  CHECK(job->wait_for_exit(3s + kExitTimeout) == 1);
  const std::string errors = job->read_stderr();
  CHECK_THAT(errors, ContainsSubstring(fmt::format("rank {} on ", rank)) && ContainsSubstring("not responded for 3 s"));
  CAPTURE(errors);
  CHECK((under_mpirun || std::ranges::count(errors, '\n') == 1));
}

TEST_CASE_METHOD(FailureFixture, "a rank that never starts ends the job after the timeout") {
  BackgroundJob job(make_mpmd_command(make_generate_command({"--timeout", "1"}), {"sleep", "600"}));
  wait_until(kStartupTimeout, [&] { return !job.read_stderr().empty(); });
  CHECK(job.wait_for_exit(kExitTimeout) == 1);
  CHECK_THAT(job.read_stderr(), ContainsSubstring("starting MPI took more than 1 s"));
}

TEST_CASE_METHOD(FailureFixture, "a job that waits for its input, or is suspended as a whole, resumes") {
  REQUIRE(mkfifo(get_path("pipe").c_str(), S_IRWXU) == 0);
  const BackgroundJob job(
      make_command("generate", {"--prompts", get_path("pipe"), "-n", "4", "--tp", "2", "--timeout", "3"}));
  int pipe = -1;
  wait_until(kStartupTimeout, [&] { return (pipe = open(get_path("pipe").c_str(), O_WRONLY | O_NONBLOCK)) >= 0; });
  for (const int signal : {SIGSTOP, SIGCONT}) {
    for (const int rank : {0, 1}) job.signal_rank(rank, signal);
    std::this_thread::sleep_for(3500ms);
  }
  CHECK(write(pipe, "a\n", 2) == 2);
  close(pipe);
  CHECK(job.wait_for_exit(kStartupTimeout) == 0);
  CHECK(job.read_stdout() == run_and_get_output(make_command("generate", {"-p", "a", "-n", "4"})));
}

TEST_CASE_METHOD(FailureFixture, "Ctrl-C leaves no process behind") {
  const bool under_mpirun = GENERATE(true, false);
  const auto job = start_decoding(under_mpirun);
  job->signal_group(SIGINT);
  const int status = job->wait_for_exit(kExitTimeout);
  CHECK((under_mpirun ? status != 0 : status == 128 + SIGINT && job->read_stderr().empty()));
}

TEST_CASE_METHOD(FailureFixture, "a signal to --tp leaves no process behind, not even a stopped rank") {
  const int signal = GENERATE(SIGTERM, SIGKILL);
  const auto job = start_decoding(false);
  job->signal_rank(2, SIGSTOP);
  job->signal_leader(signal);
  CHECK(job->wait_for_exit(kExitTimeout) == 128 + signal);
}

TEST_CASE_METHOD(FailureFixture, "ranks with different commands or settings are rejected") {
  check_fails(make_mpmd_command(make_generate_command({"--dtype", "f32"}), make_generate_command({"--dtype", "bf16"})),
              "rank 0 has `--dtype f32`, but rank 1 has `--dtype bf16`");
  check_fails(make_mpmd_command(make_generate_command(), make_generate_command({"--timeout", "0"})),
              "rank 1 has `--timeout 0`");
  check_fails(make_mpmd_command(make_generate_command(), make_rankwise_command({"--help"})), "rank 1 has `--help`");
  check_fails(make_mpmd_command(make_generate_command(), make_generate_command({"--bogus"})), "not expected: --bogus");
}

TEST_CASE_METHOD(FailureFixture, "ranks with different files are rejected, and ranks with equal copies are not") {
  const TinyCli other;
  const CommandLine mpmd_command = make_mpmd_command(
      make_generate_command(), other.make_command("generate", {"--threads", "2", "-n", "4", "--tokens", "1,2"}));
  CHECK(run_and_get_output(mpmd_command) == run_and_get_output(make_generate_command()));

  // Changes the values of every tensor, as fine-tuning does.
  std::string bytes = read_file(get_path("model.safetensors"));
  std::uint64_t header = 0;
  bytes.copy(reinterpret_cast<char*>(&header), sizeof header);
  for (std::size_t i = sizeof header + header; i < bytes.size(); i += 4) bytes[i] ^= 1;
  other.create_file("model.safetensors", bytes);
  check_fails(mpmd_command, "the ranks' checkpoints differ");

  other.patch_config(R"({"rms_norm_eps": 0.5})");
  check_fails(mpmd_command, "rank 1 has `rms_norm_eps: 0.5`");
}

TEST_CASE_METHOD(FailureFixture, "--verbose shows each rank's read bandwidth and the start-up stages, on stderr only") {
  const CommandResult quiet = run_process(make_generate_command({"--tp", "2", "--timeout", "0"}));
  const CommandResult verbose = run_process(make_generate_command({"--tp", "2", "--verbose"}));
  CHECK(quiet.errors.empty());
  CHECK(verbose.output == quiet.output);
  for (const char* part : {"started 2 rank(s)", "rank 0 read ", "rank 1 read ", " GB/s", "ran the first step"}) {
    CHECK_THAT(verbose.errors, ContainsSubstring(part));
  }
}

}  // namespace
}  // namespace rankwise::testing
