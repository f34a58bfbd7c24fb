#include <fmt/ranges.h>

#include <cmath>
#include <random>

#include "loader/weight_source.hpp"
#include "perf/report/bar_chart.hpp"
#include "perf/report/line_chart.hpp"
#include "perf/report/table.hpp"
#include "perf/sweep/quoting.hpp"
#include "perf/sweep/sweep_fixture.hpp"

namespace rankwise::testing {
namespace {

using perf::MeasurementKind;

/// Returns random text of characters that are special to shells, markup or CSV, and fragments of UTF-8.
std::string make_edge_case_text(std::mt19937& random) {
  constexpr std::string_view kCharacters = "a <>&\"'`$\\;,=@*~#!(){}\n\r\t\x01\x7F\xC3\xA9\xEF\xBF\xBE\xFF";
  std::string text(random() % 12, ' ');
  for (char& character : text) character = kCharacters[random() % kCharacters.size()];
  return text;
}

TEST_CASE("a shell splits a quoted command into its arguments") {
  std::mt19937 random(1);
  CommandLine arguments{"printf", "%s\\0"};
  std::string expected;
  for (int i = 0; i < 300; ++i) expected += arguments.emplace_back(make_edge_case_text(random)) + '\0';
  CHECK(run_and_get_output({"sh", "-c", perf::quote_shell_command(arguments)}) == expected);
}

TEST_CASE("any text is one cell of a CSV file, and leaves a chart well-formed") {
  std::mt19937 random(2);
  perf::Table table{{perf::make_text_column("text"), {"number"}}};
  perf::BarChart chart{.title = "<a>&", .subtitle = "]]>", .panels = {{}}};
  for (int i = 0; i < 300; ++i) {
    const std::string text = make_edge_case_text(random);
    table.rows.push_back({{text, fmt::to_string(i)}});
    chart.rows.push_back({text, static_cast<MeasurementKind>(i % 6)});
    chart.panels[0].bars.push_back({{{1.0 * i}}, text});
  }
  const TemporaryDirectory directory;
  write_file(directory.get_path() / "table.csv", table.format_csv());
  write_file(directory.get_path() / "chart.svg", chart.render_svg());

  const Json rows = parse_with_python(directory.get_path() / "table.csv");
  REQUIRE(rows.size() == 300);
  for (int i = 0; i < 300; ++i) {
    const std::string text = rows[i]["text"];
    CHECK(rows[i]["number"] == fmt::to_string(i));
    CHECK_FALSE((text.starts_with('=') || text.starts_with('@')));
  }
  const auto tags = parse_with_python(directory.get_path() / "chart.svg")["tags"].get<std::set<std::string>>();
  CHECK(tags == std::set<std::string>{"path", "rect", "svg", "text", "title"});
}

TEST_CASE("charts of one size, or of nothing, have finite coordinates") {
  const perf::LineChart one{.lines = {{"decode", 0, {{4, 1, Interval{0, 1e300}}}}}};
  const perf::BarChart failed{.rows = {{"tp 1", MeasurementKind::failed}}, .panels = {{.bars = {{.label = "failed"}}}}};
  for (const std::string& svg : {one.render_svg(), perf::LineChart{}.render_svg(), failed.render_svg()}) {
    CHECK_THAT(svg, !ContainsSubstring("nan") && !ContainsSubstring("inf"));
  }
}

TEST_CASE("an axis has a few ticks in decimal notation over any range") {
  std::mt19937 random(3);
  std::uniform_real_distribution<double> exponent(0, 5);
  for (int iteration = 0; iteration < 500; ++iteration) {
    const double low = std::pow(10, exponent(random) - 4);
    const double high = low * 1.5 * std::pow(10, exponent(random) * exponent(random) / 4);
    CAPTURE(low, high);
    const std::vector<double> ticks = perf::list_tick_values(low, high, perf::AxisScale::logarithmic, 7);
    CHECK((ticks.size() >= 2 && ticks.size() <= 8));
    for (const double tick : ticks) {
      const std::string label = perf::format_tick_value(tick);
      CHECK(label.find_first_not_of("0123456789.") == std::string::npos);
      CHECK(std::abs(std::stod(label) / tick - 1) < 1e-6);
      CHECK((tick >= low && tick <= high));
    }
  }
}

TEST_CASE("numbers keep three significant digits at any magnitude") {
  CommandLine texts;
  for (const double value : {0.0, 2e-5, 0.012345, 9.996, 99.94, 12345.6}) {
    texts.push_back(perf::format_significant(value));
  }
  CHECK(texts == CommandLine{"0", "2.00e-05", "0.0123", "10.0", "99.9", "12346"});
}

TEST_CASE("random weights do not depend on how a tensor is sliced") {
  const RandomWeights weights(DType::f32);
  std::vector<float> full(4 * 100);
  std::vector<float> part(2 * 30);
  weights.read("w", {{0, 4}, {0, 100}}, {full.data(), DType::f32, 4, 100, 100});
  weights.read("w", {{1, 3}, {50, 80}}, {part.data(), DType::f32, 2, 30, 30});
  for (int i = 0; i < 60; ++i) CHECK(part[i] == full[(1 + i / 30) * 100 + 50 + i % 30]);
}

}  // namespace
}  // namespace rankwise::testing
