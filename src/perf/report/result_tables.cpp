#include "perf/report/result_tables.hpp"

#include <algorithm>
#include <ranges>

#include "core/log.hpp"
#include "perf/report/summary.hpp"
#include "perf/sweep/quoting.hpp"

namespace rankwise::perf {
namespace {

std::vector<std::string> format_point_cells(const SizeResult& size, const CaseMeasurement& point) {
  const std::optional<double> difference = size.max_logit_difference;
  return {format_significant(point.first_token_ms),
          format_significant(point.ms),
          point.p10_ms && point.p90_ms ? format_interval(Interval{*point.p10_ms, *point.p90_ms}) : "-",
          format_significant(point.tokens_per_second),
          fmt::format("{:.2f}×", point.speedup),
          format_interval(point.speedup_interval),
          fmt::format("{:.0f}%", 100 * point.efficiency),
          point.imbalance ? fmt::format("{:.2f}", *point.imbalance) : "-",
          format_bytes(point.memory.peak_bytes),
          fmt::format("{:.2f}", size.kv_replication),
          difference > 0 ? fmt::format("{:.1e}", *difference) : format_significant(difference)};
}

Table::Row make_size_row(const SweepSeries& series, const SizeResult& size, const std::string& case_name) {
  Table::Row row{.kind = size.get_kind(case_name)};
  row.cells = {series.label, append_footnote_mark(fmt::to_string(size.tp_size), row.kind)};
  if (const CaseMeasurement* point = size.find_point(case_name)) {
    row.cells.append_range(format_point_cells(size, *point));
    return row;
  }
  const auto failed = std::ranges::find(size.points, case_name, &CaseMeasurement::case_name);
  const std::string& failure = failed == size.points.end() ? size.failure : failed->failure;
  const std::string_view prefix = size.method == MeasurementKind::projected ? "failed to project: " : "failed: ";
  row.note = size.method == MeasurementKind::predicted ? failure : std::string(prefix) + failure;
  return row;
}

void remove_empty_columns(Table& table) {
  for (Index column = std::ssize(table.columns) - 1; column >= 0; --column) {
    auto rows = table.rows | std::views::filter([&](const Table::Row& row) { return column < std::ssize(row.cells); });
    const auto is_empty = [&](const Table::Row& row) { return row.cells[column].empty() || row.cells[column] == "-"; };
    if (rows.empty() || !std::ranges::all_of(rows, is_empty)) continue;
    for (Table::Row& row : rows) row.cells.erase(row.cells.begin() + column);
    table.columns.erase(table.columns.begin() + column);
  }
}

}  // namespace

std::vector<BenchCase> list_all_cases(std::span<const SweepSeries> all_series) {
  std::vector<BenchCase> cases;
  for (const BenchCase& bench_case : all_series | std::views::transform(&SweepSeries::cases) | std::views::join) {
    if (!std::ranges::contains(cases, bench_case.name, &BenchCase::name)) cases.push_back(bench_case);
  }
  return cases;
}

Table make_case_table(std::span<const SweepSeries> all_series, const BenchCase& bench_case) {
  Table table{{make_text_column("series"), make_text_column("size")}};
  for (const char* heading : {"first token ms", "step ms", "p10-p90", "tokens/s", "speed-up", "95% interval",
                              "efficiency", "imbalance", "memory/rank", "KV copies", "logit diff"}) {
    table.columns.push_back({heading});
  }
  for (const SweepSeries& series : all_series) {
    if (!series.has_case(bench_case.name)) continue;
    for (const SizeResult& size : series.sizes) table.rows.push_back(make_size_row(series, size, bench_case.name));
  }
  remove_empty_columns(table);
  return table;
}

std::vector<std::string> list_case_summaries(std::span<const SweepSeries> all_series, const BenchCase& bench_case) {
  std::vector<std::string> summaries;
  for (const SweepSeries& series : all_series) {
    if (!series.has_case(bench_case.name)) continue;
    summaries.push_back((series.label.empty() ? "" : series.label + ": ") + summarize_scaling(series, bench_case));
  }
  const std::string comparison = compare_series(all_series, bench_case);
  if (!comparison.empty()) summaries.push_back(comparison);
  return summaries;
}

std::string format_results(std::span<const SweepSeries> all_series) {
  const std::vector<BenchCase> cases = list_all_cases(all_series);
  std::string text;
  for (const BenchCase& bench_case : cases) {
    if (bench_case.phase != Phase::decode) continue;
    text += fmt::format("{}\n{}\n", bench_case.name, make_case_table(all_series, bench_case).format_text());
  }
  for (const std::string& summary : list_case_summaries(all_series, cases.front())) {
    text += make_printable(summary) + "\n";
  }
  return text;
}

}  // namespace rankwise::perf
