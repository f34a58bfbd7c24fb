#include "perf/sweep/projection.hpp"

#include <ranges>

#include "core/log.hpp"

namespace rankwise::perf {
namespace {

void add_all_reduce_ms(CaseMeasurement& point, double ms) {
  point.ms += ms;
  point.breakdown_ms.all_reduce += ms;
  point.p10_ms = point.p90_ms = point.imbalance = std::nullopt;
  for (TimedRun& run : point.repeats.runs) {
    run.ms += ms;
    if (run.breakdown_ms) run.breakdown_ms->all_reduce += ms;
  }
}

CaseMeasurement make_predicted_point(const Prediction& prediction, const CasePrediction& case_prediction) {
  if (!case_prediction.fits) return {.failure = "the weights and the KV cache do not fit in memory"};
  if (!case_prediction.seconds) return {.failure = "the profile has no all-reduce times for this size"};
  CaseMeasurement point{.ms = 1e3 * case_prediction.seconds->get_total(),
                        .memory = {prediction.weight_bytes, case_prediction.kv_bytes,
                                   prediction.weight_bytes + case_prediction.kv_bytes + prediction.workspace_bytes}};
  point.breakdown_ms.add_scaled(*case_prediction.seconds, 1e3);
  return point;
}

}  // namespace

void add_modeled_all_reduces(SweepSeries& series, const ModelSpec& spec, const HardwareProfile& profile, RunMode mode) {
  mode.is_gpu = series.is_gpu;
  for (SizeResult& size : series.sizes) {
    if (!is_modeled(size.method) || !size.failure.empty()) continue;
    mode.dtype = parse_dtype(size.environment.value("dtype", "")).value_or(DType::f32);
    size.environment["transport"] = "modelled";
    for (auto&& [bench_case, point] : std::views::zip(series.cases, size.points)) {
      if (!point.has_run()) continue;
      double ms = 0;
      for (const Index bytes : list_collective_sizes(bench_case, spec, size.tp_size, mode)) {
        ms += 1e3 * profile.predict_all_reduce_seconds(bytes, size.tp_size);
      }
      add_all_reduce_ms(point, ms);
    }
  }
  series.all_reduce_model = profile.describe();
  if (series.is_gpu == profile.is_gpu) return;
  const std::string caveat = fmt::format("the all-reduce times are of {}, but the projected ranks were timed on {}",
                                         profile.is_gpu ? "GPUs" : "CPUs", profile.is_gpu ? "a CPU" : "a GPU");
  series.all_reduce_model += "; " + caveat;
  log_warning(caveat);
}

SweepSeries make_predicted_series(const ModelSpec& spec, const Scenario& scenario,
                                  std::span<const Prediction> predictions) {
  const HardwareProfile& hardware = scenario.hardware.value();
  SweepSeries series{.is_gpu = hardware.is_gpu, .all_reduce_model = hardware.describe(), .cases = scenario.cases};
  for (const Prediction& prediction : predictions) {
    SizeResult size{.tp_size = prediction.tp_size,
                    .method = MeasurementKind::predicted,
                    .environment = {{"dtype", get_dtype_name(scenario.mode.dtype)}, {"transport", "modelled"}}};
    for (const auto& [bench_case, case_prediction] : std::views::zip(scenario.cases, prediction.cases)) {
      CaseMeasurement& point = size.points.emplace_back(make_predicted_point(prediction, case_prediction));
      point.case_name = bench_case.name;
      point.ranks.push_back({{"device", hardware.name}});
    }
    series.sizes.push_back(std::move(size));
  }
  series.describe_sharding(spec);
  series.compute_speedups();
  return series;
}

}  // namespace rankwise::perf
