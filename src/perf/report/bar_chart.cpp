#include "perf/report/bar_chart.hpp"

#include <algorithm>
#include <cmath>

#include "perf/report/axis.hpp"

namespace rankwise::perf {
namespace {

constexpr double kGap = 8;
constexpr double kPixelsPerTick = 56;
constexpr double kMinPixelsPerTick = 2;

/// The pixel area of a panel's bars.
struct PanelArea {
  Point corner;
  double width = 0;
  double row_height = 0;
};

double get_bar_length(const BarChart::Bar& bar) {
  double length = 0;
  for (const BarChart::Segment& segment : bar.segments) length += segment.length;
  return length;
}

void draw_grid(SvgFigure& figure, const BarChart::Panel& panel, const PanelArea& area, double max_length,
               double scale) {
  const bool has_usable_step = panel.tick_step >= kMinPixelsPerTick / scale;
  const double step = has_usable_step ? *panel.tick_step : round_tick_step(kPixelsPerTick / scale);
  const double bottom = area.corner.y + area.row_height * static_cast<double>(panel.bars.size());
  double next_free_x = 0;
  for (int tick = 0; tick * step <= max_length; ++tick) {
    const double x = area.corner.x + tick * step * scale;
    const std::string label = panel.format_tick ? panel.format_tick(tick * step) : format_tick_value(tick * step);
    figure.draw_line({x, area.corner.y}, {x, bottom + 4}, kGrid);
    if (x - estimate_text_width(label) / 2 < next_free_x) continue;
    figure.draw_text({x, bottom + 14}, label, {Anchor::middle, kSlate.fill});
    next_free_x = x + estimate_text_width(label) / 2 + kGap;
  }
  figure.draw_text({area.corner.x + max_length * scale / 2, bottom + 32}, panel.axis_title, {Anchor::middle});
}

/// `start` is the midpoint of the bar's left edge.
void draw_bar(SvgFigure& figure, const BarChart::Bar& bar, MeasurementKind kind, Point start, double height,
              double scale) {
  constexpr double kInsideSize = 11;
  for (const BarChart::Segment& segment : bar.segments) {
    const double width = segment.length * scale;
    if (width <= 0) continue;
    const double gap = std::min(width / 4, is_modeled(kind) ? 2.0 : 1.0);
    figure.draw_box({start.x, start.y - height / 2}, width - gap, height, segment.color, kind);
    if (estimate_text_width(segment.label, kInsideSize) + 4 <= width) {
      figure.draw_text({start.x + width / 2, start.y}, segment.label,
                       {Anchor::middle, is_modeled(kind) ? kInk.fill : segment.color.text, kInsideSize});
    }
    start.x += width;
  }
  figure.draw_text(
      {start.x + 5, start.y}, bar.label,
      {.color = kind == MeasurementKind::failed ? kVermilion.fill : kInk.fill, .is_italic = is_modeled(kind)});
}

void draw_panel(SvgFigure& figure, const BarChart& chart, const BarChart::Panel& panel, const PanelArea& area) {
  double max_length = 0;
  double label_width = 0;
  for (const BarChart::Bar& bar : panel.bars) {
    max_length = std::max(max_length, get_bar_length(bar));
    if (!bar.segments.empty()) label_width = std::max(label_width, estimate_text_width(bar.label) + kGap);
  }
  if (max_length == 0) max_length = 1;
  const double scale = (area.width - label_width) / max_length;
  draw_grid(figure, panel, area, max_length, scale);
  for (std::size_t row = 0; row < panel.bars.size(); ++row) {
    const Point start{area.corner.x, area.corner.y + (static_cast<double>(row) + 0.5) * area.row_height};
    draw_bar(figure, panel.bars[row], chart.rows[row].kind, start, 0.7 * area.row_height, scale);
  }
}

}  // namespace

std::string BarChart::render_svg() const {
  SvgFigure figure(width, title);
  if (!subtitle.empty()) figure.draw_heading(subtitle);
  for (const auto& [name, color] : legend) {
    const Point key = figure.add_legend_entry(name);
    figure.draw_box({key.x - 3, key.y - 6}, 12, 12, color);
  }

  double left = 0;
  std::set<MeasurementKind> kinds;
  for (const Row& row : rows) {
    left = std::max(left, SvgFigure::kMargin + estimate_text_width(append_footnote_mark(row.label, row.kind)) + kGap);
    kinds.insert(row.kind);
  }
  const double row_height = std::clamp(240 / static_cast<double>(rows.size()), 20.0, 40.0);
  const double top = figure.reserve_height(10) + 10;
  for (const Row& row : rows) {
    figure.draw_text({SvgFigure::kMargin, figure.reserve_height(row_height) + row_height / 2},
                     append_footnote_mark(row.label, row.kind), {.is_italic = is_modeled(row.kind)});
  }
  figure.reserve_height(40);

  const double pitch = (width - left + kGap) / static_cast<double>(panels.size());
  for (const Panel& panel : panels) {
    draw_panel(figure, *this, panel, {{left, top}, pitch - kGap - SvgFigure::kMargin, row_height});
    left += pitch;
  }
  return figure.render_document(kinds);
}

}  // namespace rankwise::perf
