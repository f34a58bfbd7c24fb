#include "perf/report/svg_figure.hpp"

#include <fmt/format.h>

#include <array>
#include <utility>

#include "perf/sweep/quoting.hpp"
#include "text/unicode.hpp"

namespace rankwise::perf {
namespace {

constexpr double kKeyWidth = 20;
constexpr std::string_view kDashes = R"( stroke-dasharray="4 3")";

// SVG paths centered on the origin: a circle, a square, a triangle and a diamond.
constexpr std::array kShapes{"M-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0z", "M-3.5-3.5h7v7h-7z", "M0-4.5l4.3 8h-8.6z",
                             "M0-4.8l4.8 4.8-4.8 4.8-4.8-4.8z"};
constexpr std::string_view kCross = "M-4-4l8 8m0-8l-8 8";

}  // namespace

double estimate_text_width(std::string_view text, double size) {
  return 0.56 * size * static_cast<double>(count_characters(text));
}

std::string truncate_label(const std::string& label) {
  constexpr Index kMaxLength = 28;
  std::string text = make_printable(label);
  if (count_characters(text) <= kMaxLength) return text;
  std::string_view suffix = text;
  for (Index length = count_characters(text); length >= kMaxLength; --length) {
    suffix.remove_prefix(get_first_character(suffix).size());
  }
  return "…" + std::string(suffix);
}

SvgFigure::SvgFigure(double width, std::string title)
    : width_(width), next_legend_position_{width}, title_(std::move(title)) {}

void SvgFigure::draw_heading(std::string_view subtitle) {
  draw_text({kMargin, reserve_height(20) + 8}, title_, {.size = 15, .is_bold = true});
  draw_text({kMargin, reserve_height(24) + 8}, subtitle, {.color = kSlate.fill});
}

double SvgFigure::reserve_height(double height) { return std::exchange(height_, height_ + height); }

Point SvgFigure::add_legend_entry(std::string_view name) {
  const double width = kKeyWidth + 4 + estimate_text_width(name);
  if (next_legend_position_.x + width > width_ - kMargin) next_legend_position_ = {kMargin, reserve_height(20) + 10};
  draw_text({next_legend_position_.x + kKeyWidth + 4, next_legend_position_.y}, name);
  return {std::exchange(next_legend_position_.x, next_legend_position_.x + width + 6) + kKeyWidth / 2,
          next_legend_position_.y};
}

void SvgFigure::draw_text(Point position, std::string_view text, const TextStyle& style) {
  constexpr std::array kAnchors{"start", "middle", "end"};
  if (text.empty()) return;
  elements_ += fmt::format(
      "<text x=\"{:.1f}\" y=\"{:.1f}\" font-size=\"{}\" fill=\"{}\" text-anchor=\"{}\"{}{}{}>{}</text>\n", position.x,
      position.y + 0.35 * style.size, style.size, style.color, kAnchors.at(static_cast<std::size_t>(style.anchor)),
      style.is_bold ? R"( font-weight="bold")" : "", style.is_italic ? R"( font-style="italic")" : "",
      style.is_vertical ? fmt::format(" transform=\"rotate(-90 {:.1f} {:.1f})\"", position.x, position.y) : "",
      escape_markup(text));
}

void SvgFigure::draw_line(Point from, Point to, Color color, double width, MeasurementKind kind) {
  elements_ += fmt::format("<path d=\"M{:.1f} {:.1f}L{:.1f} {:.1f}\" stroke=\"{}\" stroke-width=\"{}\"{}/>\n", from.x,
                           from.y, to.x, to.y, color.fill, width, is_modeled(kind) ? kDashes : "");
}

void SvgFigure::draw_box(Point corner, double width, double height, Color color, MeasurementKind kind) {
  const std::string style_attributes =
      is_modeled(kind) ? fmt::format(R"( fill-opacity="0.3" stroke="{}"{})", color.fill, kDashes) : "";
  elements_ += fmt::format("<rect x=\"{:.2f}\" y=\"{:.1f}\" width=\"{:.2f}\" height=\"{:.1f}\" fill=\"{}\"{}/>\n",
                           corner.x, corner.y, width, height, color.fill, style_attributes);
}

void SvgFigure::draw_marker(Point position, std::size_t shape, Color color, MeasurementKind kind) {
  elements_ += fmt::format(
      "<path transform=\"translate({:.1f} {:.1f})\" d=\"{}\" fill=\"{}\" stroke=\"{}\" stroke-width=\"1.6\"{}/>\n",
      position.x, position.y, kind == MeasurementKind::oversubscribed ? kCross : kShapes.at(shape % kShapes.size()),
      is_modeled(kind) ? "#fff" : color.fill, color.fill,
      kind == MeasurementKind::unreliable ? R"( fill-opacity="0.25")" : "");
}

std::string SvgFigure::render_document(const std::set<MeasurementKind>& kinds) {
  for (const std::string& note : list_footnotes(kinds)) {
    draw_text({kMargin, reserve_height(16) + 12}, note, {.color = kSlate.fill, .size = 11});
  }
  return fmt::format(
      "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{0:.0f}\" height=\"{1:.0f}\" viewBox=\"0 0 {0:.0f} {1:.0f}\" "
      "role=\"img\" font-family=\"Helvetica, Arial, sans-serif\">\n<title>{2}</title>\n"
      "<rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n{3}</svg>\n",
      width_, height_ + kMargin, escape_markup(title_), elements_);
}

}  // namespace rankwise::perf
