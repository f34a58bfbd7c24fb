#include "perf/report/line_chart.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <ranges>

namespace rankwise::perf {
namespace {

using DataPoint = LineChart::DataPoint;

constexpr std::array kLineColors{kBlue, kOrange, kGreen, kVermilion, kPurple, kSky, kInk};
constexpr double kPlotHeight = 250;
constexpr double kPlotRight = kChartWidth - SvgFigure::kMargin;
constexpr double kInset = 20;
constexpr int kMaxTickCount = 7;
/// An error bar extends the axis by at most this factor, so that one wide interval does not flatten the chart.
constexpr double kMaxErrorBarRatio = 2;

Color get_line_color(std::size_t style_index) { return kLineColors.at(style_index % kLineColors.size()); }

/// Maps the values of one axis to pixels. A range of one value maps to the middle.
struct AxisMapping {
  AxisScale scale = AxisScale::linear;
  Interval range;
  double low_pixel = 0;
  double high_pixel = 0;

  double to_pixel(double value) const {
    const auto warp = [&](double x) { return scale == AxisScale::linear ? x : std::log(x); };
    const double length = warp(range.high) - warp(range.low);
    const double offset = warp(std::clamp(value, range.low, range.high)) - warp(range.low);
    return std::lerp(low_pixel, high_pixel, length > 0 ? offset / length : 0.5);
  }
};

struct PlotAxes {
  AxisMapping x;
  AxisMapping y;

  Point to_pixel(const DataPoint& point) const { return {x.to_pixel(point.x), y.to_pixel(point.y)}; }
};

std::vector<DataPoint> list_all_points(const LineChart& chart) {
  auto points =
      chart.lines | std::views::transform(&LineChart::Line::points) | std::views::join | std::ranges::to<std::vector>();
  for (const auto& [start, end] : chart.ideal_segments) points.append_range(std::array{start, end});
  return points;
}

/// Returns a range that holds `values`. Unless the ticks are fixed, it is wide enough to have several.
Interval fit_range(const LineChart::Axis& axis, const std::vector<double>& values) {
  constexpr double kMinRatio = 1.5;
  if (values.empty()) return {1, kMinRatio};
  const auto [low, high] = std::ranges::minmax(values);
  if (axis.scale == AxisScale::linear) return {0, high};
  const double padding = axis.ticks.empty() ? std::sqrt(std::max(1.0, kMinRatio * low / high)) : 1;
  return {low / padding, high * padding};
}

PlotAxes fit_axes(const LineChart& chart) {
  std::vector<double> x_values;
  std::vector<double> y_values;
  for (const DataPoint& point : list_all_points(chart)) {
    const Interval interval = point.y_interval.value_or(Interval{point.y, point.y});
    x_values.push_back(point.x);
    y_values.push_back(std::max(interval.low, point.y / kMaxErrorBarRatio));
    y_values.push_back(std::min(interval.high, point.y * kMaxErrorBarRatio));
  }
  return {{chart.x_axis.scale, fit_range(chart.x_axis, x_values)},
          {chart.y_axis.scale, fit_range(chart.y_axis, y_values)}};
}

std::map<double, std::string> list_ticks(const LineChart::Axis& axis, Interval range) {
  if (!axis.ticks.empty()) return axis.ticks;
  std::map<double, std::string> ticks;
  for (const double value : list_tick_values(range.low, range.high, axis.scale, kMaxTickCount)) {
    ticks[value] = format_tick_value(value) + axis.unit;
  }
  return ticks;
}

/// Returns the left edge of the plot, which leaves space for the widest tick label.
double draw_y_axis(SvgFigure& figure, const LineChart::Axis& axis, const AxisMapping& mapping) {
  const std::map<double, std::string> ticks = list_ticks(axis, mapping.range);
  double label_width = 0;
  for (const auto& [value, label] : ticks) label_width = std::max(label_width, estimate_text_width(label));
  const double left = SvgFigure::kMargin + 26 + label_width;
  for (const auto& [value, label] : ticks) {
    const double y = mapping.to_pixel(value);
    figure.draw_line({left, y}, {kPlotRight, y}, kGrid);
    figure.draw_text({left - 6, y}, label, {Anchor::end, kSlate.fill});
  }
  figure.draw_text({SvgFigure::kMargin + 5, std::midpoint(mapping.low_pixel, mapping.high_pixel)}, axis.title,
                   {.anchor = Anchor::middle, .is_vertical = true});
  return left;
}

/// Labels the ticks from right to left, and omits the labels that would overlap.
void draw_x_axis(SvgFigure& figure, const LineChart::Axis& axis, const AxisMapping& mapping, double left) {
  const double top = figure.reserve_height(40);
  figure.draw_line({left, top}, {kPlotRight, top}, kSlate);
  double last_free_x = kChartWidth;
  for (const auto& [value, label] : list_ticks(axis, mapping.range) | std::views::reverse) {
    const double x = mapping.to_pixel(value);
    figure.draw_line({x, top}, {x, top + 4}, kSlate);
    if (x + estimate_text_width(label) / 2 > last_free_x) continue;
    figure.draw_text({x, top + 14}, label, {Anchor::middle, kSlate.fill});
    last_free_x = x - estimate_text_width(label) / 2 - 4;
  }
  figure.draw_text({std::midpoint(left, kPlotRight), top + 32}, axis.title, {Anchor::middle});
}

/// An end that lies beyond the axis has no cap.
void draw_error_bar(SvgFigure& figure, const AxisMapping& y_axis, double x, Interval interval, Color color) {
  figure.draw_line({x, y_axis.to_pixel(interval.low)}, {x, y_axis.to_pixel(interval.high)}, color);
  for (const double end : {interval.low, interval.high}) {
    if (y_axis.range.contains(end)) {
      figure.draw_line({x - 4, y_axis.to_pixel(end)}, {x + 4, y_axis.to_pixel(end)}, color);
    }
  }
}

/// Oversubscribed and projected points each have their own branch, which starts from the preceding measurement.
void draw_series(SvgFigure& figure, const PlotAxes& axes, const LineChart::Line& line) {
  const Color color = get_line_color(line.style_index);
  std::map<MeasurementKind, Point> branch_ends;
  for (const DataPoint& point : line.points) {
    const MeasurementKind branch = point.kind == MeasurementKind::unreliable ? MeasurementKind::measured : point.kind;
    const auto start = branch_ends.find(branch_ends.contains(branch) ? branch : MeasurementKind::measured);
    const Point position = axes.to_pixel(point);
    if (start != branch_ends.end()) {
      figure.draw_line(start->second, position, color, branch == MeasurementKind::oversubscribed ? 0.6 : 2, branch);
    }
    branch_ends[branch] = position;
    if (point.y_interval) draw_error_bar(figure, axes.y, position.x, *point.y_interval, color);
  }
  // In reverse, so that a measurement covers the projection of the same size.
  for (const DataPoint& point : std::views::reverse(line.points)) {
    figure.draw_marker(axes.to_pixel(point), line.style_index, color, point.kind);
  }
}

/// Puts each label in the first corner of its marker where it overlaps nothing, or omits it.
void draw_point_labels(SvgFigure& figure, const PlotAxes& axes, const std::vector<DataPoint>& points) {
  constexpr double kLabelSize = 11;
  constexpr double kMarkerWidth = 10;
  struct Box {
    Point center;
    double width = 0;
  };
  std::vector<Box> occupied;
  occupied.reserve(2 * points.size());
  for (const DataPoint& point : points) occupied.push_back({axes.to_pixel(point), kMarkerWidth});
  for (const DataPoint& point : points) {
    const Point marker = axes.to_pixel(point);
    const double width = estimate_text_width(point.label, kLabelSize);
    for (const auto& [x_sign, y_sign] : {Point{1, -1}, Point{-1, 1}, Point{1, 1}, Point{-1, -1}}) {
      const Box box{{marker.x + x_sign * (width / 2 + 4), marker.y + y_sign * (kLabelSize + 1)}, width};
      const auto overlaps = [&](const Box& other) {
        return std::abs(box.center.x - other.center.x) < (box.width + other.width) / 2 + 2 &&
               std::abs(box.center.y - other.center.y) < kLabelSize;
      };
      if (std::ranges::any_of(occupied, overlaps)) continue;
      figure.draw_text(box.center, point.label, {Anchor::middle, kSlate.fill, kLabelSize});
      occupied.push_back(box);
      break;
    }
  }
}

void draw_line_legend(SvgFigure& figure, const LineChart& chart) {
  for (const LineChart::Line& line : chart.lines) {
    const Point key = figure.add_legend_entry(line.name);
    figure.draw_line({key.x - 10, key.y}, {key.x + 10, key.y}, get_line_color(line.style_index), 2);
    figure.draw_marker(key, line.style_index, get_line_color(line.style_index));
  }
  if (chart.ideal_segments.empty()) return;
  const Point key = figure.add_legend_entry("ideal");
  figure.draw_line({key.x - 10, key.y}, {key.x + 10, key.y}, kSilver, 2);
}

}  // namespace

std::string LineChart::render_svg() const {
  SvgFigure figure(kChartWidth, title);
  draw_line_legend(figure, *this);

  PlotAxes axes = fit_axes(*this);
  const double top = figure.reserve_height(kPlotHeight);
  axes.y.high_pixel = top + kInset;
  axes.y.low_pixel = top + kPlotHeight - (y_axis.scale == AxisScale::linear ? 0 : kInset);
  const double left = draw_y_axis(figure, y_axis, axes.y);
  axes.x.low_pixel = left + kInset;
  axes.x.high_pixel = kPlotRight - kInset;
  draw_x_axis(figure, x_axis, axes.x, left);

  for (const auto& [start, end] : ideal_segments) {
    figure.draw_line(axes.to_pixel(start), axes.to_pixel(end), kSilver, 2);
  }
  for (const Line& line : lines) draw_series(figure, axes, line);
  const std::vector<DataPoint> points = list_all_points(*this);
  draw_point_labels(figure, axes, points);
  return figure.render_document(points | std::views::transform(&DataPoint::kind) | std::ranges::to<std::set>());
}

}  // namespace rankwise::perf
