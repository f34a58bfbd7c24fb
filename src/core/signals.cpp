#include "core/signals.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <utility>

#include "core/error.hpp"

namespace rankwise {
namespace {

constexpr std::array kTerminationSignals{SIGHUP, SIGINT, SIGTERM};
constexpr std::size_t kMaxTemporaryFiles = 64;

std::atomic<bool> termination_requested = false;

/// A signal handler reads these, so they are lock-free. Null marks a free slot.
std::array<std::atomic<const char*>, kMaxTemporaryFiles> temporary_paths;

bool replace_temporary_path(const char* current, const char* replacement) {
  return std::ranges::any_of(temporary_paths, [&](std::atomic<const char*>& slot) {
    const char* expected = current;
    return slot.compare_exchange_strong(expected, replacement);
  });
}

void remove_files_and_terminate(int signal) {
  for (const char* path : temporary_paths) {
    if (path != nullptr) unlink(path);
  }
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

}  // namespace

void handle_termination_signals(void (*handler)(int)) {
  for (const int signal : kTerminationSignals) {
    if (std::signal(signal, handler) == SIG_IGN) std::signal(signal, SIG_IGN);
  }
}

void defer_termination_signals() {
  handle_termination_signals([](int /*signal*/) { termination_requested = true; });
}

bool is_termination_requested() { return termination_requested; }

ScopedFileRemoval::ScopedFileRemoval(std::string path) : path_(std::move(path)) {
  require(replace_temporary_path(nullptr, path_.c_str()), "more than {} temporary files are open", kMaxTemporaryFiles);
  for (const int signal : kTerminationSignals) {
    struct sigaction current{};
    sigaction(signal, nullptr, &current);
    if (current.sa_handler == SIG_DFL) std::signal(signal, remove_files_and_terminate);
  }
}

ScopedFileRemoval::~ScopedFileRemoval() {
  unlink(path_.c_str());
  replace_temporary_path(path_.c_str(), nullptr);
}

}  // namespace rankwise
