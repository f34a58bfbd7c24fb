#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <catch2/catch_test_macros.hpp>
#include <chrono>
#include <csignal>
#include <fstream>
#include <functional>
#include <thread>

#include "core/child_process.hpp"
#include "core/files.hpp"
#include "core/temporary_directory.hpp"
#include "support/process.hpp"

namespace rankwise::testing {

/// Fails the test if `predicate` is still false after `timeout`.
inline void wait_until(std::chrono::seconds timeout, const std::function<bool()>& predicate) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  while (!predicate()) {
    if (std::chrono::steady_clock::now() > deadline) FAIL("still waiting after " << timeout.count() << " s");
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
}

/// A command that runs in the background, in a process group of its own, as a shell would start it.
/// Its processes are those that inherit its TMPDIR, which is unique.
class BackgroundJob {
 public:
  explicit BackgroundJob(const CommandLine& command) {
    const FileDescriptor output(open(stdout_path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, S_IRWXU));
    const FileDescriptor errors(open(stderr_path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, S_IRWXU));
    leader_ = spawn_process(CommandLine{"env", "--default-signal", job_variable_} + command,
                            {.output = output.get(), .errors = errors.get(), .creates_process_group = true});
  }
  BackgroundJob(const BackgroundJob&) = delete;
  BackgroundJob& operator=(const BackgroundJob&) = delete;
  ~BackgroundJob() {
    for (const pid_t process : find_processes(job_variable_)) kill(process, SIGKILL);
  }

  std::string read_stdout() const { return read_file(stdout_path_); }
  std::string read_stderr() const { return read_file(stderr_path_); }

  void signal_leader(int signal) const { REQUIRE(kill(leader_, signal) == 0); }
  /// Signals the process group, as a terminal does.
  void signal_group(int signal) const { REQUIRE(kill(-leader_, signal) == 0); }
  void signal_rank(int rank, int signal) const {
    const std::vector<pid_t> found = find_processes(fmt::format("OMPI_COMM_WORLD_RANK={}", rank));
    REQUIRE(found.size() == 1);
    REQUIRE(kill(found.front(), signal) == 0);
  }

  /// Fails the test unless all its processes exit within `timeout`. Returns the exit status as a shell would.
  int wait_for_exit(std::chrono::seconds timeout) const {
    INFO(read_stderr());
    wait_until(timeout, [&] { return find_processes(job_variable_).empty(); });
    return to_exit_status(wait_for_process(leader_));
  }

 private:
  /// Returns this job's processes whose environment contains `variable`.
  std::vector<pid_t> find_processes(const std::string& variable) const {
    std::vector<pid_t> found;
    for (const std::filesystem::path& process : std::filesystem::directory_iterator("/proc")) {
      std::ifstream environment(process / "environ");
      bool belongs_to_job = false;
      bool has_variable = false;
      for (std::string entry; std::getline(environment, entry, '\0');) {
        belongs_to_job |= entry == job_variable_;
        has_variable |= entry == variable;
      }
      if (belongs_to_job && has_variable) found.push_back(std::stoi(process.filename()));
    }
    return found;
  }

  TemporaryDirectory directory_;
  std::string job_variable_ = "TMPDIR=" + directory_.get_path().string();
  std::filesystem::path stdout_path_ = directory_.get_path() / "output";
  std::filesystem::path stderr_path_ = directory_.get_path() / "errors";
  pid_t leader_ = 0;
};

}  // namespace rankwise::testing
