#pragma once

// A sweep's results as tables for people to read.

#include <span>
#include <string>

#include "perf/report/table.hpp"
#include "perf/sweep/results.hpp"

namespace rankwise::perf {

/// Returns the distinct cases of all series, in order of first appearance.
std::vector<BenchCase> list_all_cases(std::span<const SweepSeries> all_series);

/// Returns a row for each size of each series that has the case. Columns without any value are omitted.
Table make_case_table(std::span<const SweepSeries> all_series, const BenchCase& bench_case);

/// Returns the summary of each series that has the case, followed by their comparison.
std::vector<std::string> list_case_summaries(std::span<const SweepSeries> all_series, const BenchCase& bench_case);

/// Returns a table for each decode case, and the summaries of the first case.
std::string format_results(std::span<const SweepSeries> all_series);

}  // namespace rankwise::perf
