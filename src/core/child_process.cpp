#include "core/child_process.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "core/error.hpp"
#include "core/signals.hpp"

namespace rankwise {
namespace {

/// Returns a null-terminated array that points into `strings`.
std::vector<char*> make_pointer_array(const std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  std::ranges::transform(strings, pointers.begin(), [](const auto& text) { return const_cast<char*>(text.c_str()); });
  return pointers;
}

std::vector<std::string> merge_environment(const std::vector<std::string>& overrides) {
  std::vector<std::string> environment = overrides;
  for (char** pointer = environ; *pointer != nullptr; ++pointer) {
    const std::string_view entry = *pointer;
    const std::string_view prefix = entry.substr(0, entry.find('=') + 1);
    if (std::ranges::none_of(overrides, [&](const std::string& other) { return other.starts_with(prefix); })) {
      environment.emplace_back(entry);
    }
  }
  return environment;
}

[[noreturn]] void throw_exec_error(const std::string& program, int error_number) {
  fail("cannot run {}: {}{}", program, std::strerror(error_number),
       error_number == ENOENT ? "; install it, or add its directory to PATH" : "");
}

/// Runs between fork and exec, so it makes only async-signal-safe calls.
void configure_child(const SpawnOptions& options, pid_t parent) {
  if (options.creates_process_group) setpgid(0, 0);
  if (options.parent_death_signal != 0) {
    prctl(PR_SET_PDEATHSIG, options.parent_death_signal);
    if (getppid() != parent) std::_Exit(EXIT_FAILURE);
  }
  for (int target = 0; const int source : {options.input, options.output, options.errors}) {
    dup2(source == SpawnOptions::kNullDevice ? open("/dev/null", O_RDWR | O_CLOEXEC) : source, target++);
  }
  // The parent's handlers must not run in the child. Ignored signals stay ignored.
  for (int signal = 1; signal < NSIG; ++signal) {
    if (std::signal(signal, SIG_DFL) == SIG_IGN) std::signal(signal, SIG_IGN);
  }
  sigset_t blocked;
  sigemptyset(&blocked);
  if (options.blocks_terminal_signals) {
    sigaddset(&blocked, SIGINT);
    sigaddset(&blocked, SIGHUP);
  }
  sigprocmask(SIG_SETMASK, &blocked, nullptr);
}

}  // namespace

std::filesystem::path get_executable_path() { return std::filesystem::read_symlink("/proc/self/exe"); }

Pipe make_pipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) fail("cannot create a pipe: {}", std::strerror(errno));
  return {FileDescriptor(ends[0]), FileDescriptor(ends[1])};
}

pid_t spawn_process(const std::vector<std::string>& command, const SpawnOptions& options) {
  const std::vector<std::string> environment = merge_environment(options.environment);
  const std::vector<char*> argument_pointers = make_pointer_array(command);
  const std::vector<char*> environment_pointers = make_pointer_array(environment);
  Pipe exec_error = make_pipe();  // Carries errno if exec fails, and closes if it succeeds.

  sigset_t all_signals, previous_mask;
  sigfillset(&all_signals);
  pthread_sigmask(SIG_SETMASK, &all_signals, &previous_mask);
  const pid_t parent = getpid();
  const pid_t child = fork();
  int error_number = errno;
  if (child == 0) {
    configure_child(options, parent);
    execvpe(argument_pointers.front(), argument_pointers.data(), environment_pointers.data());
    error_number = errno;
    std::ignore = write(exec_error.writer.get(), &error_number, sizeof error_number);
    std::_Exit(EXIT_FAILURE);
  }
  pthread_sigmask(SIG_SETMASK, &previous_mask, nullptr);
  if (child < 0) throw_exec_error(command.front(), error_number);

  exec_error.writer = FileDescriptor();
  if (TEMP_FAILURE_RETRY(read(exec_error.reader.get(), &error_number, sizeof error_number)) <= 0) return child;
  wait_for_process(child);
  throw_exec_error(command.front(), error_number);
}

int wait_for_process(pid_t process) {
  int wait_status = 0;
  TEMP_FAILURE_RETRY(waitpid(process, &wait_status, 0));
  return wait_status;
}

int to_exit_status(int wait_status) {
  constexpr int kSignalOffset = 128;
  return WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : kSignalOffset + WTERMSIG(wait_status);
}

void replace_process(const std::vector<std::string>& command) {
  const std::vector<char*> pointers = make_pointer_array(command);
  execvp(pointers.front(), pointers.data());
  throw_exec_error(command.front(), errno);
}

ProcessResult run_and_capture(const std::vector<std::string>& command) {
  constexpr int kPollIntervalMilliseconds = 100;
  Pipe output = make_pipe();
  Pipe errors = make_pipe();
  const pid_t child = spawn_process(
      command, {.output = output.writer.get(), .errors = errors.writer.get(), .blocks_terminal_signals = true});
  output.writer = FileDescriptor();
  errors.writer = FileDescriptor();

  ProcessResult result;
  std::array sources{pollfd{output.reader.get(), POLLIN}, pollfd{errors.reader.get(), POLLIN}};
  std::array<char, 1 << 12> buffer{};
  for (bool is_signaled = false; sources[0].fd >= 0 || sources[1].fd >= 0;) {
    if (is_termination_requested() && !std::exchange(is_signaled, true)) kill(child, SIGTERM);
    if (poll(sources.data(), sources.size(), kPollIntervalMilliseconds) <= 0) continue;
    for (pollfd& source : sources) {
      if (source.revents == 0) continue;
      std::string& text = source.fd == output.reader.get() ? result.output : result.errors;
      if (const ssize_t byte_count = read(source.fd, buffer.data(), buffer.size()); byte_count > 0) {
        text.append(buffer.data(), byte_count);
      } else {
        source.fd = -1;
      }
    }
  }
  result.wait_status = wait_for_process(child);
  return result;
}

}  // namespace rankwise
