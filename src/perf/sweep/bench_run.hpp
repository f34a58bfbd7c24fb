#pragma once

#include <span>

#include "perf/sweep/cluster_launcher.hpp"
#include "perf/sweep/results.hpp"

namespace rankwise::perf {

/// Returns the lines of `output` that are JSON objects, skipping what launchers and NCCL print.
std::vector<Json> parse_json_lines(const std::string& output);

struct BenchRun {
  std::string command;
  std::string failure;      ///< Set if the first case fails; the others are then not run.
  std::vector<Json> lines;  ///< For each case, the JSON line of `bench`, or an object with "case" and "failure".
};

/// Runs `bench` on `cases`, of which the first must be the cheapest. If a later case fails, restarts `bench` on the
/// remaining ones. `arguments` are the model and its flags.
BenchRun run_bench(const ClusterLauncher& launcher, int rank_count, const CommandLine& arguments,
                   std::span<const BenchCase> cases);

}  // namespace rankwise::perf
