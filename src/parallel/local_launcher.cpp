#include "parallel/local_launcher.hpp"

#include <sys/wait.h>

#include <chrono>
#include <cstring>
#include <map>
#include <optional>
#include <ranges>

#include "core/child_process.hpp"
#include "core/log.hpp"
#include "core/parsing.hpp"
#include "parallel/mpi_environment.hpp"
#include "parallel/pmix_server.hpp"
#include "parallel/session_directory.hpp"

namespace rankwise {
namespace {

constexpr const char* kLauncherPidVariable = "RANKWISE_LAUNCHER_PID";
constexpr int kForwardingRequestSignal = SIGUSR1;

/// Reports a rank's failure, unless the rank has printed its own error (status 1 or 2) or its reader closed the pipe.
void report_rank_failure(int rank, pid_t process, int wait_status) {
  if (WIFEXITED(wait_status)) {
    const int status = WEXITSTATUS(wait_status);
    if (status > 2) log_error(fmt::format("rank {} (pid {}) exited with status {}", rank, process, status));
  } else if (const int signal = WTERMSIG(wait_status); signal != SIGPIPE) {
    const std::string_view hint = signal == SIGKILL  ? "; check whether the host ran out of memory"
                                  : signal == SIGBUS ? "; check whether /dev/shm is full"
                                                     : "";
    log_error(
        fmt::format("rank {} (pid {}) exited on signal {} ({}){}", rank, process, signal, strsignal(signal), hint));
  }
}

/// Owns the rank processes, and handles this process's signals synchronously.
class RankSupervisor {
 public:
  /// Blocks the signals that `wait_for_ranks` handles. Threads that start later inherit the mask.
  RankSupervisor() {
    std::signal(SIGCHLD, SIG_DFL);
    sigemptyset(&signals_);
    for (const int signal : {SIGCHLD, kForwardingRequestSignal, SIGHUP, SIGINT, SIGTERM}) {
      struct sigaction action{};
      sigaction(signal, nullptr, &action);
      if (action.sa_handler != SIG_IGN || signal == kForwardingRequestSignal) sigaddset(&signals_, signal);
    }
    pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
  }
  RankSupervisor(const RankSupervisor&) = delete;
  RankSupervisor& operator=(const RankSupervisor&) = delete;
  ~RankSupervisor() {
    signal_ranks(SIGKILL);
    for (const pid_t process : std::views::keys(ranks_)) wait_for_process(process);
  }

  void spawn_rank(int rank, const std::vector<std::string>& command, std::vector<std::string> environment) {
    const SpawnOptions options{.input = rank == 0 ? STDIN_FILENO : SpawnOptions::kNullDevice,
                               .environment = std::move(environment),
                               .parent_death_signal = SIGKILL};
    ranks_[spawn_process(command, options)] = rank;
  }

  /// Returns the first non-zero exit status, or 0.
  int wait_for_ranks() {
    while (!ranks_.empty()) {
      siginfo_t details{};
      const int signal = sigtimedwait(&signals_, &details, kill_deadline_ ? &kSignalInterval : nullptr);
      if (signal == SIGCHLD) {
        reap_ranks();
      } else if (signal == kForwardingRequestSignal) {
        if (draining_rank_ == 0) draining_rank_ = details.si_pid;
      } else if (signal > 0) {
        handle_termination_signal(signal);
      } else if (kill_deadline_) {
        // A draining rank survives its first SIGTERM.
        signal_ranks(std::chrono::steady_clock::now() < *kill_deadline_ ? SIGTERM : SIGKILL);
      }
    }
    return exit_status_;
  }

  /// If a signal terminated the job, terminates this process with the same signal, so that its parent sees the cause.
  void reraise_termination_signal() const {
    if (termination_signal_ == 0) return;
    std::signal(termination_signal_, SIG_DFL);
    std::raise(termination_signal_);
    sigset_t unblocked;
    sigemptyset(&unblocked);
    sigaddset(&unblocked, termination_signal_);
    pthread_sigmask(SIG_UNBLOCK, &unblocked, nullptr);
  }

 private:
  static constexpr timespec kSignalInterval{.tv_nsec = 100'000'000};
  /// The time that ranks have to remove their partial output files.
  static constexpr std::chrono::seconds kGracePeriod{3};

  void signal_ranks(int signal) const {
    for (const pid_t process : std::views::keys(ranks_)) kill(process, signal);
  }

  void terminate_ranks(int signal) {
    if (kill_deadline_) return;
    kill_deadline_ = std::chrono::steady_clock::now() + kGracePeriod;
    signal_ranks(signal);
    signal_ranks(SIGCONT);  // A stopped rank handles no other signal.
  }

  void handle_termination_signal(int signal) {
    const pid_t draining_rank = std::exchange(draining_rank_, 0);
    if (signal == SIGTERM && draining_rank != 0 && kill(draining_rank, SIGTERM) == 0) return;
    if (termination_signal_ == 0) termination_signal_ = signal;
    terminate_ranks(signal);
  }

  void reap_ranks() {
    // If several ranks have exited, one that a signal killed is the likely cause of the others' errors.
    std::optional<std::tuple<int, pid_t, int>> failure;
    std::erase_if(ranks_, [&](const auto& entry) {
      const auto [process, rank] = entry;
      int wait_status = 0;
      if (waitpid(process, &wait_status, WNOHANG) == 0) return false;
      if (wait_status != 0 && (!failure || WIFSIGNALED(wait_status))) failure = {rank, process, wait_status};
      return true;
    });
    if (!failure || kill_deadline_) return;
    exit_status_ = to_exit_status(std::get<2>(*failure));
    std::apply(report_rank_failure, *failure);
    terminate_ranks(SIGTERM);
  }

  sigset_t signals_{};
  std::map<pid_t, int> ranks_;  ///< The ranks that have not been reaped.
  pid_t draining_rank_ = 0;
  int termination_signal_ = 0;
  int exit_status_ = 0;
  std::optional<std::chrono::steady_clock::time_point> kill_deadline_;  ///< Set once the job is terminating.
};

}  // namespace

int run_local_ranks(int rank_count, const std::vector<std::string>& command) {
  RankSupervisor supervisor;
  int exit_status = 0;
  {
    const SessionDirectory session(rank_count);
    export_local_job_environment(rank_count, session.get_path());
    setenv(kLauncherPidVariable, std::to_string(getpid()).c_str(), 1);
    const PmixServer server(rank_count, session.get_path());
    for (int rank = 0; rank < rank_count; ++rank) {
      std::vector<std::string> environment = server.register_rank(rank);
      environment.append_range(get_local_rank_environment(rank));
      supervisor.spawn_rank(rank, command, std::move(environment));
    }
    exit_status = supervisor.wait_for_ranks();
  }
  supervisor.reraise_termination_signal();
  return exit_status;
}

bool has_local_launcher() { return get_environment_number<pid_t>(kLauncherPidVariable).has_value(); }

void request_sigterm_forwarding() {
  const pid_t launcher = get_environment_number<pid_t>(kLauncherPidVariable).value_or(0);
  if (launcher > 0) kill(launcher, kForwardingRequestSignal);
}

}  // namespace rankwise
