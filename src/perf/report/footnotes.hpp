#pragma once

#include <set>
#include <string>
#include <vector>

#include "perf/sweep/measurement_kind.hpp"

namespace rankwise::perf {

/// Appends the symbol of `kind`, if it has a footnote.
std::string append_footnote_mark(const std::string& label, MeasurementKind kind);
/// Returns the footnotes that explain the marks of `kinds`.
std::vector<std::string> list_footnotes(const std::set<MeasurementKind>& kinds);

}  // namespace rankwise::perf
