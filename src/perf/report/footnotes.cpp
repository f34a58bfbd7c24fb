#include "perf/report/footnotes.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

namespace rankwise::perf {
namespace {

struct Footnote {
  MeasurementKind kind;
  std::string_view mark;
  std::string_view text;
};

constexpr auto kFootnotes = std::to_array<Footnote>(
    {{MeasurementKind::oversubscribed, "†", "Ranks share a core or a GPU, so the times say nothing about scaling."},
     {MeasurementKind::unreliable, "‡", "Unreliable: noisy, or faster than the roofline allows."},
     {MeasurementKind::projected, "*", "Projected: the largest rank was timed alone, and all-reduces were modeled."},
     {MeasurementKind::predicted, "~", "Predicted by the cost model; nothing was run."}});

}  // namespace

std::string append_footnote_mark(const std::string& label, MeasurementKind kind) {
  const auto* footnote = std::ranges::find(kFootnotes, kind, &Footnote::kind);
  return footnote == kFootnotes.end() ? label : label + std::string(footnote->mark);
}

std::vector<std::string> list_footnotes(const std::set<MeasurementKind>& kinds) {
  std::vector<std::string> notes;
  for (const auto& [kind, mark, text] : kFootnotes) {
    if (kinds.contains(kind)) notes.push_back(fmt::format("{} {}", mark, text));
  }
  return notes;
}

}  // namespace rankwise::perf
