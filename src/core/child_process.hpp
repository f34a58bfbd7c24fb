#pragma once

// Starts programs, without a shell.

#include <sys/types.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

namespace rankwise {

std::filesystem::path get_executable_path();

/// Owns a file descriptor.
class FileDescriptor {
 public:
  explicit FileDescriptor(int descriptor = -1) : descriptor_(descriptor) {}
  FileDescriptor(FileDescriptor&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  FileDescriptor& operator=(FileDescriptor other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~FileDescriptor() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  int get() const { return descriptor_; }

 private:
  int descriptor_;
};

/// Both ends close on exec.
struct Pipe {
  FileDescriptor reader;
  FileDescriptor writer;
};
Pipe make_pipe();

struct SpawnOptions {
  static constexpr int kNullDevice = -1;

  /// The descriptors that become the child's standard streams.
  int input = kNullDevice;
  int output = STDOUT_FILENO;
  int errors = STDERR_FILENO;
  std::vector<std::string> environment;  ///< NAME=VALUE entries that extend or override this process's environment.
  int parent_death_signal = SIGTERM;     ///< Sent to the child when the spawning thread exits; 0 for none.
  bool blocks_terminal_signals = false;  ///< Blocks SIGINT and SIGHUP in the child. No other signal is ever blocked.
  bool creates_process_group = false;
};

/// Starts `command`, whose program is searched for on PATH. Throws if it cannot be executed.
pid_t spawn_process(const std::vector<std::string>& command, const SpawnOptions& options = {});
/// Returns the `waitpid` status.
int wait_for_process(pid_t process);
/// Converts a `waitpid` status as a shell does: signal N gives 128 + N.
int to_exit_status(int wait_status);
/// Replaces this process with `command`. Throws if it cannot be executed.
[[noreturn]] void replace_process(const std::vector<std::string>& command);

struct ProcessResult {
  int wait_status = 0;
  std::string output;
  std::string errors;
};

/// Runs `command` to completion with no input, and captures its standard output and standard error. The child gets one
/// SIGTERM if this process dies or has a deferred termination signal. It does not also get the terminal's SIGINT or
/// SIGHUP, because a second signal makes mpirun exit without terminating its ranks.
ProcessResult run_and_capture(const std::vector<std::string>& command);

}  // namespace rankwise
