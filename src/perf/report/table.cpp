#include "perf/report/table.hpp"

#include <fmt/ranges.h>

#include <cmath>
#include <cstdlib>
#include <ranges>

#include "perf/sweep/quoting.hpp"
#include "text/unicode.hpp"

namespace rankwise::perf {
namespace {

std::vector<std::string> list_table_footnotes(const Table& table) {
  std::set<MeasurementKind> kinds;
  for (const Table::Row& row : table.rows) kinds.insert(row.kind);
  return list_footnotes(kinds);
}

std::vector<Table::Row> prepend_heading_row(const Table& table) {
  std::vector<Table::Row> rows(1);
  for (const Table::Column& column : table.columns) rows.front().cells.push_back(column.heading);
  rows.insert(rows.end(), table.rows.begin(), table.rows.end());
  return rows;
}

std::string_view get_css_class(MeasurementKind kind) {
  switch (kind) {
    case MeasurementKind::measured: return "measured";
    case MeasurementKind::oversubscribed:
    case MeasurementKind::unreliable: return "unreliable";
    case MeasurementKind::projected:
    case MeasurementKind::predicted: return "modeled";
    case MeasurementKind::failed: break;
  }
  return "failed";
}

}  // namespace

std::vector<std::string> Table::format_text_lines() const {
  std::vector<Row> all_rows = prepend_heading_row(*this);
  auto widths = columns | std::views::transform(&Column::min_width) | std::ranges::to<std::vector>();
  for (Row& row : all_rows) {
    for (auto&& [cell, width] : std::views::zip(row.cells, widths)) {
      cell = make_printable(cell);
      width = std::max(width, count_characters(cell));
    }
  }
  std::vector<std::string> lines;
  for (const Row& row : all_rows) {
    std::string line;
    for (const auto& [cell, width, column] : std::views::zip(row.cells, widths, columns)) {
      const std::string padding(width - count_characters(cell), ' ');
      line += (column.type == CellType::text ? cell + padding : padding + cell) + "  ";
    }
    line += make_printable(row.note);
    line.erase(line.find_last_not_of(' ') + 1);
    lines.push_back(line + '\n');
  }
  return lines;
}

std::string Table::format_text() const {
  const std::string text = fmt::to_string(fmt::join(format_text_lines(), ""));
  const std::vector<std::string> notes = list_table_footnotes(*this);
  return notes.empty() ? text : fmt::format("{}\n{}\n", text, fmt::join(notes, "\n"));
}

std::string Table::format_html() const {
  const auto format_cell = [&](std::string_view tag, std::size_t column, std::string_view text) {
    return fmt::format("<{0}{1}>{2}</{0}>", tag, columns[column].type == CellType::text ? R"( class="text")" : "",
                       escape_markup(text));
  };
  std::string html = "<div class=\"table\"><table>\n<tr>";
  for (std::size_t i = 0; i < columns.size(); ++i) html += format_cell("th", i, columns[i].heading);
  html += "</tr>\n";
  for (const Row& row : rows) {
    html += fmt::format(R"(<tr class="{}">)", get_css_class(row.kind));
    for (std::size_t i = 0; i < row.cells.size(); ++i) html += format_cell("td", i, row.cells[i]);
    if (!row.note.empty()) {
      html += fmt::format(R"(<td class="text" colspan="{}">{}</td>)", columns.size() - row.cells.size(),
                          escape_markup(row.note));
    }
    html += "</tr>\n";
  }
  html += "</table></div>\n";
  for (const std::string& note : list_table_footnotes(*this)) html += fmt::format("<p class=\"note\">{}</p>\n", note);
  return html;
}

std::string Table::format_csv() const {
  std::string csv;
  for (Row& row : prepend_heading_row(*this)) {
    row.cells.resize(columns.size());
    for (std::size_t i = 0; !csv.empty() && i < columns.size(); ++i) {
      if (columns[i].type == CellType::text) row.cells[i] = quote_csv_cell(row.cells[i]);
    }
    csv += fmt::format("{}\n", fmt::join(row.cells, ","));
  }
  return csv;
}

std::vector<Table::Column> list_breakdown_columns() {
  const auto make_column = [](CostCategory category) { return Table::Column{std::string(to_string(category))}; };
  return kCostCategories | std::views::transform(make_column) | std::ranges::to<std::vector>();
}

std::vector<std::string> format_breakdown_cells(const TimeBreakdown& breakdown) {
  const auto format_percentage = [&](CostCategory category) {
    return fmt::format("{:.0f}%", 100 * breakdown[category] / breakdown.get_total());
  };
  return kCostCategories | std::views::transform(format_percentage) | std::ranges::to<std::vector>();
}

std::string format_json_cell(const Json& value) {
  if (value.is_null()) return {};
  return value.is_string() ? value.get<std::string>() : serialize_json(value);
}

std::string format_interval(const std::optional<Interval>& interval) {
  return interval ? fmt::format("{}-{}", format_significant(interval->low), format_significant(interval->high)) : "-";
}

std::string format_significant(std::optional<double> value, int digit_count) {
  if (!value) return "-";
  std::string scientific = fmt::format("{:.{}e}", *value, digit_count - 1);
  const double rounded = std::abs(std::strtod(scientific.c_str(), nullptr));
  if (rounded == 0) return "0";
  if (rounded < 1e-3 || rounded >= 1e9) return scientific;
  return fmt::format("{:.{}f}", *value,
                     std::max(0, digit_count - 1 - static_cast<int>(std::floor(std::log10(rounded)))));
}

}  // namespace rankwise::perf
