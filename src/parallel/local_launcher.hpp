#pragma once

#include <string>
#include <vector>

namespace rankwise {

/// Runs `command` as `rank_count` MPI ranks on this host, with every socket on loopback, and returns the first non-zero
/// exit status, or 0. The ranks inherit standard output and standard error, and rank 0 inherits standard input.
/// A failed rank terminates the others. SIGHUP, SIGINT and SIGTERM terminate the ranks, and then this process.
/// Call it at most once, before any thread starts.
int run_local_ranks(int rank_count, const std::vector<std::string>& command);

/// Returns true if `run_local_ranks` started this process.
bool has_local_launcher();
/// Asks the local launcher, if there is one, to forward its next SIGTERM to this rank only, and to keep the job
/// running.
void request_sigterm_forwarding();

}  // namespace rankwise
