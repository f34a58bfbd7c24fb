#include "perf/report/html_report.hpp"

#include <fmt/ranges.h>

#include <ranges>
#include <set>

#include "core/files.hpp"
#include "perf/report/result_tables.hpp"
#include "perf/report/results_file.hpp"
#include "perf/report/sweep_charts.hpp"
#include "perf/sweep/quoting.hpp"

namespace rankwise::perf {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kHtmlHead = R"(<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { max-width: 1140px; margin: 0 auto; padding: 32px 20px 48px; background: #f5f6f8; color: #1c2430;
       font: 15px/1.5 Helvetica, Arial, sans-serif; overflow-wrap: anywhere; }
h1 { margin: 0; font-size: 27px; line-height: 1.25; }
h2 { margin: 36px 0 8px; font-size: 19px; }
h2::first-letter { text-transform: uppercase; }
header p, .note, th { color: #5b6573; }
header p { margin: 4px 0; }
.summary { margin: 16px 0; padding: 14px 18px; border-left: 4px solid #0072b2; background: #e6f1f7; font-size: 17px; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 460px), 1fr)); gap: 16px; }
figure, .table { margin: 0; border: 1px solid #e4e7eb; border-radius: 8px; background: #fff; overflow-x: auto; }
figcaption { padding: 14px 16px 0; color: #5b6573; font-size: 13px; }
figcaption b { display: block; color: #1c2430; font-size: 16px; }
figure svg { display: block; width: 100%; height: auto; }
.table { margin: 16px 0 8px; }
table { width: 100%; border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; }
th, td { padding: 7px 10px; text-align: right; vertical-align: top; white-space: nowrap; }
td { border-top: 1px solid #e4e7eb; }
.text { text-align: left; }
td.text:last-child { white-space: normal; }
.unreliable { color: #5b6573; }
.modeled { font-style: italic; background: repeating-linear-gradient(135deg, #fff 0 6px, #edf3f8 6px 12px); }
.failed { color: #a34700; }
.note { margin: 0; font-size: 13px; }
</style>
)";

/// Returns the distinct values of `key` among the ranks of `sizes`, separated by commas.
std::string join_rank_values(std::span<const SizeResult> sizes, const char* key) {
  std::set<std::string> values;
  for (const CaseMeasurement& point : sizes | std::views::transform(&SizeResult::points) | std::views::join) {
    for (const Json& rank : point.ranks) {
      if (rank.contains(key)) values.insert(format_json_cell(rank[key]));
    }
  }
  return fmt::to_string(fmt::join(values, ", "));
}

/// Returns the value of `key` in the environment of the first size that has one.
Json find_environment_value(const SweepSeries& series, const char* key) {
  for (const SizeResult& size : series.sizes) {
    if (size.environment.contains(key)) return size.environment[key];
  }
  return {};
}

bool is_prediction(const SweepSeries& series) { return series.sizes.front().method == MeasurementKind::predicted; }

Table make_placement_table(const SweepSeries& series) {
  Table table{{make_text_column("size"),
               make_text_column("hosts"),
               make_text_column("device"),
               {"threads"},
               make_text_column("transport"),
               make_text_column("remarks")}};
  for (const SizeResult& size : series.sizes) {
    if (!size.failure.empty()) continue;
    const std::span only_size(&size, 1);
    const bool is_oversubscribed = std::ranges::any_of(size.points, &CaseMeasurement::shares_device);
    const MeasurementKind kind = is_oversubscribed ? MeasurementKind::oversubscribed : size.method;
    table.rows.push_back(
        {{append_footnote_mark(fmt::to_string(size.tp_size), kind), join_rank_values(only_size, "host"),
          join_rank_values(only_size, "device"), join_rank_values(only_size, "threads"),
          format_json_cell(size.environment.value("transport", Json())),
          size.logits_failure.empty() ? "" : "logits not compared: " + size.logits_failure},
         kind});
  }
  return table;
}

Table make_provenance_table(const SweepSeries& series) {
  Table table{{make_text_column("setting"), make_text_column("value")}};
  const auto add_row = [&](const std::string& name, const std::string& value) {
    if (!value.empty()) table.rows.push_back({{name, value}});
  };
  add_row("command", series.command);
  add_row("date", series.date);
  add_row("launcher", series.launcher);
  add_row("CPU", join_rank_values(series.sizes, "cpu_model"));
  add_row("hardware profile", series.all_reduce_model);
  const Json versions = find_environment_value(series, "versions");
  for (const auto& [name, version] : versions.items()) add_row(name, format_json_cell(version));
  return table;
}

std::string render_series_line(const SweepSeries& series) {
  std::vector<std::string> parts{series.label,
                                 join_rank_values(series.sizes, "device"),
                                 format_json_cell(find_environment_value(series, "dtype")),
                                 series.random_weights ? "random weights" : "",
                                 is_prediction(series) ? "predicted from config.json; nothing was run" : "",
                                 series.date.substr(0, series.date.find('T'))};
  std::erase(parts, "");
  return fmt::format("<p>{}</p>\n", escape_markup(fmt::to_string(fmt::join(parts, " · "))));
}

class ReportPage {
 public:
  ReportPage(std::span<const SweepSeries> all_series, fs::path directory)
      : all_series_(all_series), directory_(std::move(directory)) {}

  /// Also writes each chart to its own file.
  std::string render_html() {
    std::string html = render_header();
    for (const auto& [index, bench_case] : std::views::enumerate(list_all_cases(all_series_))) {
      html += render_case(bench_case, index == 0);
    }
    for (const SweepSeries& series : all_series_) {
      html += fmt::format("<h2>Environment{}</h2>\n", series.label.empty() ? "" : " of " + escape_markup(series.label));
      if (!is_prediction(series)) html += make_placement_table(series).format_html();
      html += make_provenance_table(series).format_html();
    }
    return html + "</html>\n";
  }

 private:
  std::string render_header() const {
    const auto models = all_series_ | std::views::transform(&SweepSeries::model) | std::ranges::to<std::set>();
    std::string html =
        fmt::format("{0}<title>Scaling of {1}</title>\n<header><h1>{2} scaling of {1}</h1>\n", kHtmlHead,
                    escape_markup(fmt::to_string(fmt::join(models, ", "))),
                    std::ranges::all_of(all_series_, is_prediction) ? "Predicted tensor-parallel" : "Tensor-parallel");
    std::set<std::string> all_reduce_models;
    for (const SweepSeries& series : all_series_) {
      html += render_series_line(series);
      if (!is_prediction(series) && !series.all_reduce_model.empty()) all_reduce_models.insert(series.all_reduce_model);
    }
    for (const std::string& model : all_reduce_models) {
      html += fmt::format("<p>Projections use the all-reduce times of {}.</p>\n", escape_markup(model));
    }
    return html + "</header>\n";
  }

  /// The first case opens the page: its summary is highlighted, and it has the chart that is common to all cases.
  std::string render_case(const BenchCase& bench_case, bool is_first) {
    std::string html = is_first ? "" : fmt::format("<h2>{}</h2>\n", describe_case(bench_case));
    for (const std::string& summary : list_case_summaries(all_series_, bench_case)) {
      html += fmt::format("<p{}>{}</p>\n", is_first ? R"( class="summary")" : "", escape_markup(summary));
    }
    std::vector<ChartFile> charts = make_scaling_charts(all_series_, bench_case);
    const auto has_baseline = [&](const SweepSeries& series) {
      return series.find_baseline(bench_case.name) != nullptr;
    };
    if (std::ranges::any_of(all_series_, has_baseline)) {
      charts.push_back(make_time_chart(all_series_, bench_case));
      charts.push_back(make_memory_chart(all_series_, bench_case));
    }
    if (is_first) charts.push_back(make_heads_chart(all_series_.front()));
    return html + embed_new_charts(charts) + make_case_table(all_series_, bench_case).format_html();
  }

  /// Skips the charts that an earlier case has shown.
  std::string embed_new_charts(const std::vector<ChartFile>& charts) {
    std::string html = "<div class=\"charts\">\n";
    for (const auto& [file_name, title, caption, svg] : charts) {
      if (!written_file_names_.insert(file_name).second) continue;
      write_text(directory_ / file_name, svg);
      html += fmt::format("<figure><figcaption><b>{}</b>{}</figcaption>\n{}</figure>\n", escape_markup(title),
                          escape_markup(caption), svg);
    }
    return html + "</div>\n";
  }

  std::span<const SweepSeries> all_series_;
  fs::path directory_;
  std::set<std::string> written_file_names_;
};

}  // namespace

void write_report(std::span<const SweepSeries> all_series, const fs::path& directory) {
  write_text(directory / "results.json", serialize_results(all_series));
  write_text(directory / "results.csv", format_results_csv(all_series));
  write_text(directory / "report.html", ReportPage(all_series, directory).render_html());
}

}  // namespace rankwise::perf
