#include "cli/launcher.hpp"

#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <ctime>
#include <string>

#include "cli/command_line.hpp"
#include "core/child_process.hpp"
#include "core/error.hpp"
#include "core/parsing.hpp"
#include "parallel/launch_command.hpp"
#include "parallel/local_launcher.hpp"

namespace rankwise {
namespace {

constexpr const char* kLaunchTimeVariable = "RANKWISE_LAUNCHED_AT";

using Clock = std::chrono::steady_clock;

/// The dynamic loader has run until now without blocking, so the CPU time used is the process's age.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
const Clock::time_point kProcessStart = Clock::now() - std::chrono::microseconds(std::clock());

std::atomic<bool> drain_requested = false;
struct sigaction previous_sigterm_action{};

}  // namespace

int launch_ranks(const LaunchRequest& request) {
  if (request.hostfile) {
    const Hostfile hostfile(*request.hostfile);
    replace_process(make_hostfile_command(hostfile, request.rank_count, request.command));
  }
  if (request.uses_slurm) {
    require(is_in_slurm_allocation(),
            "--slurm requires an allocation, but SLURM_JOB_ID is not set; use sbatch or salloc");
    check_slurm_gpu_binding();
    replace_process(make_slurm_command(request.rank_count, request.command));
  }
  setenv(kLaunchTimeVariable, std::to_string(kProcessStart.time_since_epoch().count()).c_str(), 1);
  return run_local_ranks(request.rank_count.value_or(1), request.command);
}

void drain_on_sigterm() {
  struct sigaction action{};
  action.sa_flags = SA_RESTART;
  action.sa_handler = [](int signal) {
    drain_requested = true;
    sigaction(signal, &previous_sigterm_action, nullptr);
  };
  sigaction(SIGTERM, &action, &previous_sigterm_action);
  request_sigterm_forwarding();
}

const std::atomic<bool>& get_drain_flag() { return drain_requested; }

bool is_stderr_terminal() { return isatty(STDERR_FILENO) != 0; }

Clock::time_point get_launch_time() {
  const auto ticks = get_environment_number<Clock::rep>(kLaunchTimeVariable);
  return ticks ? Clock::time_point(Clock::duration(*ticks)) : kProcessStart;
}

}  // namespace rankwise
