#pragma once

// Runs programs as a user would.

#include <string>
#include <vector>

namespace rankwise::testing {

using CommandLine = std::vector<std::string>;

CommandLine operator+(CommandLine first, const CommandLine& second);

struct CommandResult {
  int status = 0;
  std::string output;
  std::string errors;
};

/// Runs `command` to completion. Fails the test on a timeout.
CommandResult run_process(const CommandLine& command);
/// Returns the standard output of `command`. Fails the test unless it exits with status 0.
std::string run_and_get_output(const CommandLine& command);

/// Returns the prefix that runs a command as `rank_count` ranks, for any user and any number of cores.
CommandLine make_mpirun_command(int rank_count);
/// Returns the command that runs this build's rankwise with `arguments`.
CommandLine make_rankwise_command(const CommandLine& arguments);
/// Returns the command that runs this test program's cases that match `filter`.
CommandLine make_self_command(const std::string& filter);

}  // namespace rankwise::testing
