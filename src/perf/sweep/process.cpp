#include "perf/sweep/process.hpp"

#include <sys/wait.h>

#include <csignal>
#include <sstream>
#include <utility>

#include "core/child_process.hpp"
#include "core/signals.hpp"

namespace rankwise::perf {
namespace {

constexpr std::size_t kMaxErrorLength = 600;
constexpr std::size_t kMaxNoticeLength = 200;
constexpr std::string_view kErrorPrefix = "rankwise: error: ";

/// Returns rankwise's error message if there is one, and otherwise the exit status and the launcher's first notice.
std::string describe_failure(int wait_status, const std::string& errors) {
  if (WIFEXITED(wait_status) && WEXITSTATUS(wait_status) == 0) return {};
  const std::size_t error_offset = errors.find(kErrorPrefix);
  std::istringstream stream(error_offset == std::string::npos ? errors
                                                              : errors.substr(error_offset + kErrorPrefix.size()));
  std::string message;
  for (std::string word; stream >> word && !word.starts_with("rankwise:");) {
    if (!word.starts_with("--------")) {
      message += ' ' + word;
    } else if (!message.empty()) {
      break;  // mpirun delimits each notice with lines of dashes.
    }
  }
  const std::size_t max_length = error_offset == std::string::npos ? kMaxNoticeLength : kMaxErrorLength;
  if (message.size() > max_length) message = message.substr(0, max_length) + "…";
  if (error_offset != std::string::npos) return make_printable(message.erase(0, 1));
  const std::string cause = WIFEXITED(wait_status) ? fmt::format("ended with status {}", WEXITSTATUS(wait_status))
                            : WTERMSIG(wait_status) == SIGKILL
                                ? "killed, perhaps out of memory"
                                : fmt::format("ended by signal {}", WTERMSIG(wait_status));
  return make_printable(message.empty() ? cause : cause + ':' + message);
}

}  // namespace

CommandResult run_program(const CommandLine& command) {
  CommandResult command_result{.command = quote_shell_command(command)};
  try {
    ProcessResult result = run_and_capture(command);
    command_result.failure = describe_failure(result.wait_status, result.errors);
    command_result.output = std::move(result.output);
    command_result.errors = std::move(result.errors);
  } catch (const Error& error) {
    command_result.failure = make_printable(error.what());
  }
  if (is_termination_requested()) throw InterruptedError("interrupted");
  return command_result;
}

}  // namespace rankwise::perf
