#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "parallel/launch_command.hpp"
#include "perf/sweep/process.hpp"

namespace rankwise::perf {

/// Starts ranks on the hostfile's hosts if there is one, otherwise in the current Slurm allocation, otherwise on this
/// host. Each host's slots are filled before the next host is used.
class ClusterLauncher {
 public:
  /// With `verbose`, each run's command and standard error are logged.
  ClusterLauncher(const std::optional<std::filesystem::path>& hostfile, bool verbose);

  /// Returns "hostfile", "slurm" or "local".
  std::string_view get_kind() const;
  /// Returns an empty string if there is no hostfile.
  std::string get_hostfile_text() const { return hostfile_ ? hostfile_->get_text() : ""; }

  /// Runs this program with `arguments` on `rank_count` ranks.
  CommandResult run_ranks(int rank_count, const CommandLine& arguments) const;
  /// Runs this program with `arguments` as one local process.
  CommandResult run_locally(const CommandLine& arguments) const;

 private:
  CommandResult run_and_log(const CommandLine& command) const;

  bool verbose_;
  std::optional<Hostfile> hostfile_;
};

}  // namespace rankwise::perf
