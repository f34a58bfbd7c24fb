#pragma once

#include <filesystem>
#include <span>

#include "perf/sweep/results.hpp"

namespace rankwise::perf {

/// Writes results.json, results.csv, report.html, and each chart of the report as an SVG file.
void write_report(std::span<const SweepSeries> all_series, const std::filesystem::path& directory);

}  // namespace rankwise::perf
