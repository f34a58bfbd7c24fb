#pragma once

#include <filesystem>
#include <vector>

#include "perf/sweep/cluster_launcher.hpp"
#include "perf/sweep/journal.hpp"
#include "perf/sweep/results.hpp"

namespace rankwise::perf {

struct SeriesConfig {
  std::string label;
  CommandLine arguments;  ///< The model and the flags of each run.
};

struct SweepConfig {
  std::vector<SeriesConfig> series;
  std::vector<int> measured_sizes;   ///< In ascending order.
  std::vector<int> projected_sizes;  ///< Sizes for which only the largest rank runs.
  std::vector<BenchCase> cases;
  int repeat_count = 1;
  Index vocab_size = 0;  ///< Bounds the token ids of the logit check.
};

/// Returns, for each context length, a decode case for each batch size followed by a prefill case.
std::vector<BenchCase> make_case_grid(const std::vector<int>& batch_sizes, const std::vector<int>& context_lengths);

/// Runs every size of every series once in each of `repeat_count` rounds, so that drift affects all of them alike, and
/// then repeats the cases that have a `TimingWarning`. Runs that are in `journal` are not repeated; new ones are added.
/// Returns the sizes of each series, without speed-ups, and without communication in the projected sizes.
std::vector<std::vector<SizeResult>> run_sweep(const SweepConfig& config, const ClusterLauncher& launcher,
                                               Journal& journal);

}  // namespace rankwise::perf
