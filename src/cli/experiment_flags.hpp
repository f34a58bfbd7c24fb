#pragma once

// Flags and output that the performance commands share.

#include <filesystem>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "cli/options.hpp"
#include "perf/sweep/cluster_launcher.hpp"
#include "perf/sweep/results.hpp"

namespace rankwise {

/// The largest batch size that a `bench` case accepts.
inline constexpr Index kMaxBatchSize = 9999;

/// The flags of `scale` and `compare`, which measure by running other rankwise commands as child processes.
class ExperimentFlags {
 public:
  /// Adds --hostfile and the runtime flags.
  void add_flags(CommandRegistry& registry, CLI::App& command);

  /// Throws under mpirun or srun, because a rank cannot launch other ranks.
  static void require_no_launcher(const World& world);
  /// Also defers termination signals, so that one stops the current child and is reported as an error.
  perf::ClusterLauncher make_launcher(const Arguments& arguments) const;
  /// Returns the runtime flags that the user gave, except those named in `excluded`.
  perf::CommandLine get_forwarded_flags(const std::set<std::string>& excluded = {}) const;

 private:
  std::optional<std::filesystem::path> hostfile_;
  perf::CommandLine runtime_flags_;
};

/// Adds --repeat.
void add_repeat_flag(CLI::App& command, int& repeat_count, const std::string& help);

/// Returns this process's command line, quoted for a shell.
std::string get_process_command_line();

/// Prints the tables and the summary of the report in the `-o` directory, or with --json its results.
void print_sweep_results(std::span<const perf::SweepSeries> all_series, const Arguments& arguments);

/// Returns MODEL and --revision in a form that is valid on any host and in any working directory.
perf::CommandLine make_model_arguments(const Arguments& arguments);

/// Parses a list such as "1,2,4..8" into at most `max_count` distinct values from 1 to `max_value`, in ascending order.
std::vector<int> parse_counts(std::string_view flag, std::string_view list, Index max_value, std::size_t max_count);

}  // namespace rankwise
