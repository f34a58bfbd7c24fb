#include "support/process.hpp"

#include <fmt/ranges.h>
#include <sys/wait.h>

#include <catch2/catch_test_macros.hpp>
#include <cstdlib>
#include <filesystem>

#include "core/child_process.hpp"
#include "core/files.hpp"
#include "core/temporary_directory.hpp"
#include "support/emulation.hpp"

namespace rankwise::testing {
namespace {

constexpr int kTimeoutExitStatus = 124;

std::string quote_for_shell(const std::string& argument) {
  std::string quoted = "'";
  for (const char character : argument) quoted += character == '\'' ? "'\\''" : std::string(1, character);
  return quoted + "' ";
}

}  // namespace

CommandLine operator+(CommandLine first, const CommandLine& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

CommandResult run_process(const CommandLine& command) {
  const TemporaryDirectory directory;
  // Concurrent mpirun processes race to create and remove one session directory, unless each has its own TMPDIR.
  std::string line = "TMPDIR=" + quote_for_shell(directory.get_path());
  // mpirun otherwise sleeps for seconds between the signals that it sends to a failed job.
  line += "OMPI_MCA_odls_base_sigkill_timeout=0 timeout --kill-after 10 600 ";
  for (const std::string& argument : command) line += quote_for_shell(argument);
  line += fmt::format("< /dev/null > {} 2> {}", quote_for_shell(directory.get_path() / "output"),
                      quote_for_shell(directory.get_path() / "errors"));
  // NOLINTNEXTLINE(bugprone-command-processor): every argument is quoted.
  const int status = std::system(line.c_str());
  if (!WIFEXITED(status) || WEXITSTATUS(status) == kTimeoutExitStatus) FAIL(line << " hung or was killed");
  return {WEXITSTATUS(status), read_file(directory.get_path() / "output"), read_file(directory.get_path() / "errors")};
}

std::string run_and_get_output(const CommandLine& command) {
  const CommandResult result = run_process(command);
  INFO(fmt::format("{}\n{}{}", fmt::join(command, " "), result.output, result.errors));
  REQUIRE(result.status == 0);
  return result.output;
}

CommandLine make_mpirun_command(int rank_count) {
  return {"mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", std::to_string(rank_count)};
}

CommandLine make_rankwise_command(const CommandLine& arguments) {
  const std::filesystem::path tests = get_executable_path().parent_path();
  return CommandLine{is_gpu_emulated ? tests / "rankwise_emulated" : tests.parent_path() / "rankwise"} + arguments;
}

CommandLine make_self_command(const std::string& filter) { return {get_executable_path(), filter, "--order", "decl"}; }

}  // namespace rankwise::testing
