#pragma once

// Handling of the termination signals: SIGHUP, SIGINT and SIGTERM.

#include <string>

namespace rankwise {

/// Installs `handler` for each termination signal that is not ignored, as SIGHUP is under nohup.
void handle_termination_signals(void (*handler)(int));

/// Makes termination signals only set `is_termination_requested`, so that the caller can throw and destructors can
/// remove partial output.
void defer_termination_signals();
bool is_termination_requested();

/// Unlinks `path` on destruction, or before one of these signals terminates the process. A signal that already has a
/// handler keeps it.
class ScopedFileRemoval {
 public:
  explicit ScopedFileRemoval(std::string path);
  ScopedFileRemoval(const ScopedFileRemoval&) = delete;
  ScopedFileRemoval& operator=(const ScopedFileRemoval&) = delete;
  ~ScopedFileRemoval();

  const std::string& get_path() const { return path_; }

 private:
  std::string path_;
};

}  // namespace rankwise
