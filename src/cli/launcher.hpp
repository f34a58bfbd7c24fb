#pragma once

#include <atomic>
#include <chrono>

namespace rankwise {

struct LaunchRequest;

/// Starts the ranks, and returns their exit status. With a hostfile or Slurm, mpirun or srun replaces this process.
int launch_ranks(const LaunchRequest& request);

/// After this call, the first SIGTERM to this process, or to its local launcher, only sets `get_drain_flag()`. A second
/// one terminates the job.
void drain_on_sigterm();
const std::atomic<bool>& get_drain_flag();

/// Returns true if standard error is a terminal.
bool is_stderr_terminal();

/// Returns the start time of this process, or of its local launcher.
std::chrono::steady_clock::time_point get_launch_time();

}  // namespace rankwise
