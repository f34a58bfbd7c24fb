#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "perf/measure/statistics.hpp"
#include "perf/report/axis.hpp"
#include "perf/report/svg_figure.hpp"

namespace rankwise::perf {

/// Lines with markers and vertical error bars. The axes fit the data.
struct LineChart {
  struct Axis {
    std::string title;
    AxisScale scale = AxisScale::logarithmic;  ///< A linear axis starts at zero.
    std::string unit;                          ///< Follows each generated tick label.
    std::map<double, std::string> ticks;       ///< Labels by value; if empty, round values are generated.
  };
  struct DataPoint {
    double x = 1;
    double y = 1;
    std::optional<Interval> y_interval;
    MeasurementKind kind = MeasurementKind::measured;
    std::string label;  ///< Drawn beside the marker, if it overlaps no other label or marker.
  };
  struct Line {
    std::string name;
    std::size_t style_index = 0;  ///< Selects the color and the marker shape.
    std::vector<DataPoint> points;
  };

  std::string title;  ///< The accessible name; it is not drawn.
  Axis x_axis;
  Axis y_axis;
  std::vector<Line> lines;
  std::vector<std::pair<DataPoint, DataPoint>> ideal_segments;

  std::string render_svg() const;
};

}  // namespace rankwise::perf
