#include <cmath>

#include "core/json.hpp"
#include "core/log.hpp"
#include "perf/report/axis.hpp"
#include "perf/report/bar_chart.hpp"
#include "perf/report/table.hpp"
#include "perf/sweep/comparison.hpp"

namespace rankwise::perf {
namespace {

using Metric = std::optional<double> VariantResult::*;

constexpr double kComparisonWidth = 900;
/// Above this ratio of perplexities, a linear axis would hide the differences among the good variants.
constexpr double kMaxLinearAxisRatio = 8;

std::string describe_comparison(const ComparisonConfig& config) {
  return fmt::format("Batch {} and context {} on {} rank(s); perplexity over {} tokens", config.batch_size,
                     config.context, config.tp_size, config.text_token_count - 1);
}

/// Plots `metric / unit` for each result. The original model's bar is gray.
BarChart::Panel make_metric_panel(const std::vector<VariantResult>& results, Metric metric, std::string axis,
                                  Color color, double unit = 1) {
  BarChart::Panel panel{std::move(axis)};
  for (const VariantResult& result : results) {
    BarChart::Bar& bar = panel.bars.emplace_back();
    if (const std::optional<double> value = result.*metric) {
      bar = {{{*value / unit, &result == &results.front() ? kSlate : color}}, format_significant(*value / unit)};
    } else {
      bar.label = result.kind == MeasurementKind::failed ? "refused" : "none";
    }
  }
  return panel;
}

void make_logarithmic(BarChart::Panel& panel) {
  for (BarChart::Bar& bar : panel.bars) {
    for (BarChart::Segment& segment : bar.segments) segment.length = std::log10(segment.length);
  }
  panel.axis_title += ", logarithmic";
  panel.tick_step = 1;
  panel.format_tick = [](double exponent) { return format_tick_value(std::pow(10, exponent)); };
}

}  // namespace

std::string format_comparison(const ComparisonConfig& config, const std::vector<VariantResult>& results) {
  Table table{{make_text_column("variant"), {"decode tokens/s"}, {"prefill tokens/s"}, {"KV cache"}, {"perplexity"}}};
  for (const VariantResult& result : results) {
    Table::Row row{{append_footnote_mark(result.name, result.kind)}, result.kind, "refused: " + result.note};
    if (result.kind != MeasurementKind::failed) {
      row.cells.insert(
          row.cells.end(),
          {format_significant(result.decode_tokens_per_second), format_significant(result.prefill_tokens_per_second),
           format_bytes(static_cast<Index>(*result.kv_bytes)), format_significant(result.perplexity, 4)});
      row.note = result.note;
    }
    table.rows.push_back(row);
  }
  return fmt::format("{}\n\n{}", describe_comparison(config), table.format_text());
}

std::string serialize_comparison(const ComparisonConfig& config, const std::vector<VariantResult>& results) {
  std::string lines;
  for (const VariantResult& result : results) {
    const bool has_run = result.kind != MeasurementKind::failed;
    Json line{{"variant", make_printable(result.name)},
              {"status", has_run ? "measured" : "refused"},
              {"tp_size", config.tp_size},
              {"batch", config.batch_size},
              {"context", config.context}};
    if (result.decode_tokens_per_second) line["tokens_per_second"] = *result.decode_tokens_per_second;
    if (result.prefill_tokens_per_second) line["prefill_tokens_per_second"] = *result.prefill_tokens_per_second;
    if (result.kv_bytes) line["kv_bytes"] = static_cast<Index>(*result.kv_bytes);
    if (result.perplexity) line["perplexity"] = *result.perplexity;
    if (has_run) line["shares_device"] = result.kind == MeasurementKind::oversubscribed;
    if (!result.note.empty()) line[has_run ? "remark" : "reason"] = result.note;
    lines += line.dump() + "\n";
  }
  return lines;
}

std::string render_comparison_chart(const ComparisonConfig& config, const std::vector<VariantResult>& results) {
  BarChart chart{.title = "Attention variants", .subtitle = describe_comparison(config), .width = kComparisonWidth};
  for (const VariantResult& result : results) chart.rows.push_back({truncate_label(result.name), result.kind});

  chart.panels = {make_metric_panel(results, &VariantResult::decode_tokens_per_second, "decode tokens/s", kBlue),
                  make_metric_panel(results, &VariantResult::kv_bytes, "KV cache, MiB", kGreen, 1 << 20),
                  make_metric_panel(results, &VariantResult::perplexity, "perplexity", kOrange)};
  const auto worst = std::ranges::max(results, {}, &VariantResult::perplexity).perplexity;
  if (worst > kMaxLinearAxisRatio * *results.front().perplexity) make_logarithmic(chart.panels.back());
  return chart.render_svg();
}

}  // namespace rankwise::perf
