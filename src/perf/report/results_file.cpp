#include "perf/report/results_file.hpp"

#include <ranges>

#include "perf/report/summary.hpp"
#include "perf/report/table.hpp"

namespace rankwise::perf {
namespace {

/// Keys have been added since version 1 was first written; all of those are optional.
constexpr int kResultsVersion = 1;

std::string_view get_status(const SizeResult& size, bool has_run) {
  if (!has_run) return "failed";
  if (size.method == MeasurementKind::predicted) return "predicted";
  return size.method == MeasurementKind::projected ? "projected" : "measured";
}

Json serialize_point(const SizeResult& size, const BenchCase& bench_case, const CaseMeasurement& point) {
  Json json{{"case", bench_case.name},
            {"batch", bench_case.lengths.size()},
            {"context", bench_case.lengths.back()},
            {"status", get_status(size, point.has_run())}};
  if (!point.has_run()) {
    json["failure"] = point.failure;
    return json;
  }
  json.update({{"ms", point.ms},
               {"ms_interval", serialize_interval(point.repeats.estimate_ms())},
               {"p10_ms", point.p10_ms},
               {"p90_ms", point.p90_ms},
               {"tokens_per_second", point.tokens_per_second},
               {"tokens_per_second_per_rank", point.tokens_per_second / size.tp_size},
               {"first_token_ms", point.first_token_ms},
               {"baseline_tp_size", point.baseline_tp_size},
               {"speed_up", point.speedup},
               {"speed_up_interval", serialize_interval(point.speedup_interval)},
               {"efficiency", point.efficiency},
               {"imbalance", point.imbalance},
               {"shares_device", point.shares_device},
               {"weight_bytes", point.memory.weight_bytes},
               {"kv_bytes", point.memory.kv_bytes},
               {"peak_memory_bytes", point.memory.peak_bytes},
               {"breakdown_ms", serialize_breakdown(point.breakdown_ms)},
               {"ranks", point.ranks}});
  if (point.repeats.warning != TimingWarning::none) json["warning"] = to_string(point.repeats.warning);
  for (const TimedRun& run : point.repeats.runs) json["repeats"].push_back(serialize_timed_run(run));
  return json;
}

/// Omits the points.
Json serialize_size(const SizeResult& size) {
  Json json{{"tp_size", size.tp_size},
            {"status", get_status(size, size.failure.empty())},
            {"command", size.command},
            {"kv_replication", size.kv_replication},
            {"max_logit_difference", size.max_logit_difference}};
  if (!size.failure.empty()) json["failure"] = size.failure;
  if (!size.logits_failure.empty()) json["logits_failure"] = size.logits_failure;
  json.update(size.environment);
  for (const auto& [query, kv] : size.heads) {
    json["heads"].push_back({{"q_heads", {query.begin, query.end}}, {"kv_heads", {kv.begin, kv.end}}});
  }
  return json;
}

Json serialize_series(const SweepSeries& series) {
  Json json{{"version", kResultsVersion},
            {"model", series.model},
            {"random_weights", series.random_weights},
            {"command", series.command},
            {"launcher", series.launcher},
            {"device_type", series.is_gpu ? "cuda" : "cpu"},
            {"query_heads_by_kv_head", series.query_counts_by_kv_head}};
  if (!series.label.empty()) json["label"] = series.label;
  if (!series.date.empty()) json["date"] = series.date;
  if (!series.hostfile_text.empty()) json["hostfile"] = series.hostfile_text;
  if (!series.all_reduce_model.empty()) json["all_reduce_model"] = series.all_reduce_model;
  for (const BenchCase& bench_case : series.cases) {
    json["verdicts"][bench_case.name] = summarize_scaling(series, bench_case);
  }
  for (const SizeResult& size : series.sizes) {
    Json entry = serialize_size(size);
    entry["points"] = Json::array();
    for (const auto& [bench_case, point] : std::views::zip(series.cases, size.points)) {
      entry["points"].push_back(serialize_point(size, bench_case, point));
    }
    json["sizes"].push_back(std::move(entry));
  }
  return json;
}

CaseMeasurement parse_point(const Json& json) {
  CaseMeasurement point{.case_name = json.at("case"), .failure = json.value("failure", "")};
  if (!point.has_run()) return point;
  const TimedRun median = parse_timed_run(json);
  point.ms = median.ms;
  point.p10_ms = median.p10_ms;
  point.p90_ms = median.p90_ms;
  point.breakdown_ms = median.breakdown_ms.value_or(TimeBreakdown{});
  point.memory = {to_index(json.at("weight_bytes")), to_index(json.at("kv_bytes")),
                  to_index(json.at("peak_memory_bytes"))};
  point.imbalance = find_number(json, "imbalance");
  point.shares_device = json.at("shares_device");
  point.ranks = json.at("ranks").get<std::vector<Json>>();
  point.repeats.warning = parse_timing_warning(json.value("warning", "none"));
  for (const Json& run : json.value("repeats", Json::array())) point.repeats.runs.push_back(parse_timed_run(run));
  require(point.repeats.runs.empty() || !point.repeats.list_ms().empty(), "all \"repeats\" of {} are discarded",
          point.case_name);
  return point;
}

SizeResult parse_size(const Json& json) {
  constexpr Index kMaxTpSize = 1 << 20;
  const Index tp_size = to_index(json.at("tp_size"));
  require(tp_size >= 1 && tp_size <= kMaxTpSize, "\"tp_size\" must be from 1 to {}, got {}", kMaxTpSize, tp_size);
  SizeResult size{.tp_size = static_cast<int>(tp_size),
                  .command = json.at("command"),
                  .failure = json.value("failure", ""),
                  .kv_replication = json.at("kv_replication"),
                  .max_logit_difference = find_number(json, "max_logit_difference"),
                  .logits_failure = json.value("logits_failure", "")};
  if (json.at("status") == "projected") size.method = MeasurementKind::projected;
  if (json.at("status") == "predicted") size.method = MeasurementKind::predicted;
  for (const char* key : kEnvironmentKeys) {
    if (json.contains(key)) size.environment[key] = json[key];
  }
  for (const Json& rank : json.at("heads")) {
    size.heads.push_back({to_range(rank.at("q_heads")), to_range(rank.at("kv_heads"))});
  }
  for (const Json& point : json.at("points")) size.points.push_back(parse_point(point));
  return size;
}

SweepSeries parse_series(const Json& json) {
  require(json.at("version") == kResultsVersion, "it has version {:.40}, and this rankwise reads version {}",
          serialize_json(json["version"]), kResultsVersion);
  SweepSeries series{.label = json.value("label", ""),
                     .model = json.at("model"),
                     .date = json.value("date", ""),
                     .command = json.at("command"),
                     .launcher = json.at("launcher"),
                     .hostfile_text = json.value("hostfile", ""),
                     .random_weights = json.at("random_weights"),
                     .all_reduce_model = json.value("all_reduce_model", ""),
                     .query_counts_by_kv_head = json.value("query_heads_by_kv_head", std::map<Index, int>())};
  for (const auto& [case_name, summary] : json.at("verdicts").items()) series.cases.emplace_back(case_name);
  for (const Json& entry : json.at("sizes")) {
    const SizeResult& size = series.sizes.emplace_back(parse_size(entry));
    require(size.failure.empty()
                ? std::ranges::equal(size.points, series.cases, {}, &CaseMeasurement::case_name, &BenchCase::name)
                : size.points.empty(),
            R"(the "points" of tp_size {} do not match the cases in "verdicts")", size.tp_size);
  }
  require(!series.cases.empty() && !series.sizes.empty(), "it has no cases or no sizes");
  require(std::ranges::is_sorted(series.sizes, {}, &SizeResult::tp_size), R"("sizes" must ascend in "tp_size")");
  series.is_gpu = json.value("device_type", "") == "cuda" || series.has_gpu_rank();
  series.compute_speedups();
  return series;
}

/// Returns the values of one CSV row by column heading.
Json flatten_point(const SweepSeries& series, const SizeResult& size, std::size_t case_index) {
  const CaseMeasurement failed{.failure = size.failure};
  const Json point =
      serialize_point(size, series.cases[case_index], size.points.empty() ? failed : size.points[case_index]);
  Json values{{"model", series.model},
              {"label", series.label},
              {"date", series.date},
              {"tp_size", size.tp_size},
              {"kv_replication", size.kv_replication},
              {"max_logit_difference", size.max_logit_difference}};
  values.update(point);
  for (const CostCategory category : kCostCategories) {
    if (point.contains("breakdown_ms")) {
      values[fmt::format("{}_ms", to_string(category))] = point["breakdown_ms"][to_string(category)];
    }
  }
  for (const std::string key : {"ms", "speed_up"}) {
    const Json interval = point.value(key + "_interval", Json());
    if (!interval.is_null()) values.update({{key + "_low", interval[0]}, {key + "_high", interval[1]}});
  }
  return values;
}

std::vector<Table::Column> list_csv_columns() {
  std::vector<Table::Column> columns{
      make_text_column("model"), {"tp_size"}, make_text_column("case"), {"batch"}, {"context"},
      make_text_column("status")};
  for (const char* key : {"shares_device", "ms", "p10_ms", "p90_ms", "tokens_per_second", "first_token_ms",
                          "baseline_tp_size", "speed_up", "efficiency", "imbalance", "weight_bytes", "kv_bytes",
                          "peak_memory_bytes", "kv_replication", "max_logit_difference"}) {
    columns.push_back({key});
  }
  for (const CostCategory category : kCostCategories) columns.push_back({fmt::format("{}_ms", to_string(category))});
  for (const char* key : {"failure", "warning", "label", "date"}) columns.push_back(make_text_column(key));
  for (const char* key : {"ms_low", "ms_high", "speed_up_low", "speed_up_high", "tokens_per_second_per_rank"}) {
    columns.push_back({key});
  }
  return columns;
}

}  // namespace

std::string serialize_results(std::span<const SweepSeries> all_series) {
  Json json = serialize_series(all_series.front());
  for (const SweepSeries& series : all_series.subspan(1)) json["comparisons"].push_back(serialize_series(series));
  return serialize_json(json) + "\n";
}

std::vector<SweepSeries> load_results(const std::filesystem::path& path) {
  const Json json = read_json(path);
  try {
    std::vector<SweepSeries> all_series{parse_series(json)};
    for (const Json& series : json.value("comparisons", Json::array())) all_series.push_back(parse_series(series));
    return all_series;
  } catch (const std::exception& error) {
    fail("{} is not a usable results file: {}; `rankwise scale` writes one", path.string(), error.what());
  }
}

std::string format_results_csv(std::span<const SweepSeries> all_series) {
  Table table{list_csv_columns()};
  for (const SweepSeries& series : all_series) {
    for (const SizeResult& size : series.sizes) {
      for (std::size_t case_index = 0; case_index < series.cases.size(); ++case_index) {
        const Json values = flatten_point(series, size, case_index);
        Table::Row& row = table.rows.emplace_back();
        for (const Table::Column& column : table.columns) {
          row.cells.push_back(format_json_cell(values.value(column.heading, Json())));
        }
      }
    }
  }
  return table.format_csv();
}

}  // namespace rankwise::perf
