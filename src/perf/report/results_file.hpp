#pragma once

// The stored forms of a sweep's results: results.json and results.csv.

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "perf/sweep/results.hpp"

namespace rankwise::perf {

/// The first series is the top-level object, and any others are in its "comparisons".
std::string serialize_results(std::span<const SweepSeries> all_series);
/// Reads a file that `serialize_results` wrote, in this release or an earlier one.
std::vector<SweepSeries> load_results(const std::filesystem::path& path);

/// Returns a row for each series, size and case.
std::string format_results_csv(std::span<const SweepSeries> all_series);

}  // namespace rankwise::perf
