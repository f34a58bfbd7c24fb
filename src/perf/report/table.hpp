#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/json.hpp"
#include "perf/measure/statistics.hpp"
#include "perf/model/cost.hpp"
#include "perf/report/footnotes.hpp"

namespace rankwise::perf {

/// A table of plain-text cells that renders as terminal text, HTML or CSV.
struct Table {
  enum class CellType : std::uint8_t {
    number,  ///< Formatted by this program, and aligned right.
    text,    ///< Aligned left, and quoted in CSV.
  };
  struct Column {
    std::string heading;
    CellType type = CellType::number;
    Index min_width = 0;  ///< In the text form. It aligns rows that are printed one at a time.
  };
  struct Row {
    std::vector<std::string> cells;
    MeasurementKind kind = MeasurementKind::measured;
    std::string note;  ///< Follows the cells, spanning the columns that have none.
  };

  std::vector<Column> columns;
  std::vector<Row> rows;

  /// Returns the heading line and a line for each row, each with its line break.
  std::vector<std::string> format_text_lines() const;
  /// The text and HTML forms end with footnotes.
  std::string format_text() const;
  std::string format_html() const;
  /// Omits notes and footnotes.
  std::string format_csv() const;
};

inline Table::Column make_text_column(std::string heading, Index min_width = 0) {
  return {std::move(heading), Table::CellType::text, min_width};
}

inline Table::Column make_number_column(std::string heading, Index min_width) {
  return {std::move(heading), Table::CellType::number, min_width};
}

/// Returns a column for each category of a step's time, and the percentages that fill them.
std::vector<Table::Column> list_breakdown_columns();
std::vector<std::string> format_breakdown_cells(const TimeBreakdown& breakdown);

/// Formats `value` with `digit_count` significant digits, or all its integer digits if more; "-" if unset.
std::string format_significant(std::optional<double> value, int digit_count = 3);
/// Returns a string unquoted, null as an empty string, and any other value as JSON.
std::string format_json_cell(const Json& value);
/// Returns "low-high", or "-" if `interval` is unset.
std::string format_interval(const std::optional<Interval>& interval);

}  // namespace rankwise::perf
