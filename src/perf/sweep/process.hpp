#pragma once

#include <string>

#include "core/error.hpp"
#include "perf/sweep/quoting.hpp"

namespace rankwise::perf {

/// Reports a termination signal. No child process is running when it is thrown.
class InterruptedError : public Error {
 public:
  using Error::Error;
};

struct CommandResult {
  std::string command;  ///< Quoted for a shell.
  std::string output;
  std::string errors;
  std::string failure;  ///< A one-line cause; empty on success.
};

/// Runs `command` to completion without a shell or standard input. The child is terminated if this process is
/// interrupted or killed. If termination signals are deferred, an interruption throws `InterruptedError`.
CommandResult run_program(const CommandLine& command);

}  // namespace rankwise::perf
