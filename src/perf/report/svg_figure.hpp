#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "perf/report/footnotes.hpp"

namespace rankwise::perf {

/// A position in pixels from the top left corner.
struct Point {
  double x = 0;
  double y = 0;
};

struct Color {
  std::string_view fill;
  std::string_view text;  ///< A text color that is legible on `fill`.
};

// The Okabe-Ito palette, which is safe for common color vision deficiencies, and grays.
inline constexpr Color kBlue{"#0072b2", "#fff"};
inline constexpr Color kSky{"#56b4e9", "#111"};
inline constexpr Color kGreen{"#009e73", "#fff"};
inline constexpr Color kOrange{"#e69f00", "#111"};
inline constexpr Color kVermilion{"#d55e00", "#fff"};
inline constexpr Color kPurple{"#cc79a7", "#111"};
inline constexpr Color kInk{"#1c2430", "#fff"};
inline constexpr Color kSlate{"#5b6573", "#fff"};
inline constexpr Color kSilver{"#c3c9d1", "#111"};
inline constexpr Color kGrid{"#e4e7eb", "#111"};

inline constexpr double kChartWidth = 560;

enum class Anchor : std::uint8_t { start, middle, end };

struct TextStyle {
  Anchor anchor = Anchor::start;
  std::string_view color = kInk.fill;
  double size = 12;
  bool is_bold = false;
  bool is_italic = false;
  bool is_vertical = false;  ///< Rotated to read from bottom to top.
};

/// Returns an upper estimate in pixels, since the viewer's fonts are unknown.
double estimate_text_width(std::string_view text, double size = TextStyle{}.size);

/// Shortens a long label from the left, since the end of a path is its most specific part.
std::string truncate_label(const std::string& label);

/// An SVG image laid out from top to bottom: title, legend, plot and footnotes. It uses no style sheet, script or id,
/// so it renders identically when embedded in a page or a paper.
class SvgFigure {
 public:
  static constexpr double kMargin = 16;

  /// `title` is the accessible name, which only `draw_heading` makes visible.
  SvgFigure(double width, std::string title);

  void draw_heading(std::string_view subtitle);

  /// Reserves the next `height` pixels for the caller, and returns their top coordinate.
  double reserve_height(double height);
  /// Draws `name` in the legend, and returns the center of the space for its symbol.
  Point add_legend_entry(std::string_view name);

  /// The text is centered vertically on `position`.
  void draw_text(Point position, std::string_view text, const TextStyle& style = {});
  /// Dashed for a modeled value.
  void draw_line(Point from, Point to, Color color, double width = 1, MeasurementKind kind = MeasurementKind::measured);
  /// Translucent with a dashed outline for a modeled value.
  void draw_box(Point corner, double width, double height, Color color,
                MeasurementKind kind = MeasurementKind::measured);
  /// Solid for a measurement, pale if it is unreliable, hollow for a modeled value, and a cross for oversubscribed
  /// ranks.
  void draw_marker(Point position, std::size_t shape, Color color, MeasurementKind kind = MeasurementKind::measured);

  /// Returns the SVG document, with the footnotes for `kinds`.
  std::string render_document(const std::set<MeasurementKind>& kinds);

 private:
  double width_;
  double height_ = kMargin;
  Point next_legend_position_;
  std::string title_;
  std::string elements_;
};

}  // namespace rankwise::perf
