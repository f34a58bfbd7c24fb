#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "perf/report/svg_figure.hpp"

namespace rankwise::perf {

struct LegendEntry {
  std::string name;
  Color color;
};

/// Horizontal stacked bars, in side-by-side panels that share their row labels.
struct BarChart {
  struct Row {
    std::string label;
    MeasurementKind kind = MeasurementKind::measured;
  };
  struct Segment {
    double length = 0;
    Color color = kBlue;
    std::string label;  ///< Drawn inside the segment, if it fits.
  };
  struct Bar {
    std::vector<Segment> segments;
    std::string label;  ///< Drawn after the bar.
  };
  struct Panel {
    std::string axis_title;
    std::vector<Bar> bars;            ///< One for each row.
    std::optional<double> tick_step;  ///< The grid spacing; by default a round number.
    /// Formats a tick label; by default the value is printed.
    std::function<std::string(double)> format_tick;
  };

  std::string title;
  std::string subtitle;  ///< The title is drawn only if there is a subtitle.
  std::vector<LegendEntry> legend;
  std::vector<Row> rows;
  std::vector<Panel> panels;
  double width = kChartWidth;

  std::string render_svg() const;
};

}  // namespace rankwise::perf
