#include "perf/model/prediction.hpp"

#include <algorithm>
#include <future>
#include <map>
#include <numeric>
#include <span>
#include <utility>

#include "engine/limits.hpp"

namespace rankwise {
namespace {

/// Returns the mean time of `step` over all ranks. A collective starts when the slowest rank reaches it; the other
/// ranks' idle time is `waiting`.
TimeBreakdown predict_step_seconds(std::span<const RankClass> groups, const DryRunStep& step,
                                   const HardwareProfile& hardware) {
  const int tp_size = groups.front().representative.size;
  TimeBreakdown mean;
  std::vector<double> max_segment_seconds;  // One entry for the work before each collective.
  for (const auto& [representative, rank_count, weight_bytes, dry_run] : groups) {
    TimeBreakdown class_seconds;
    std::size_t segment = 0;
    double segment_seconds = 0;
    for (const Cost& cost : dry_run->compute_step_costs(step)) {
      const double seconds = hardware.predict_seconds(cost, tp_size);
      class_seconds[cost.category] += seconds;
      if (cost.category != CostCategory::all_reduce) {
        segment_seconds += seconds;
        continue;
      }
      if (segment == max_segment_seconds.size()) max_segment_seconds.push_back(0);
      max_segment_seconds[segment] = std::max(max_segment_seconds[segment], segment_seconds);
      class_seconds.waiting -= std::exchange(segment_seconds, 0);
      ++segment;
    }
    mean.add_scaled(class_seconds, 1.0 * rank_count / tp_size);
  }
  mean.waiting = std::max(0.0, std::accumulate(max_segment_seconds.begin(), max_segment_seconds.end(), mean.waiting));
  return mean;
}

struct PageDemand {
  Index required_count = 0;   ///< A decode case needs all sequences resident; prefills can run serially.
  Index requested_count = 0;  ///< What the engine allocates if memory allows.
};

PageDemand compute_page_demand(const BenchCase& bench_case, const KvCacheGroups& groups, const RunMode& mode) {
  const EngineLimits limits =
      make_limits(std::ssize(bench_case.lengths), bench_case.lengths.back(), get_max_step_size(mode.is_gpu), groups);
  const Index longest = limits.get_peak_page_count(bench_case.lengths.back());
  Index batch_page_count = 0;
  for (const Index length : bench_case.lengths) {
    batch_page_count += limits.get_peak_page_count(length, bench_case.get_cached_length(length));
  }
  return {std::max(longest, bench_case.phase == Phase::decode ? batch_page_count : 0), limits.page_count};
}

void add_memory_usage(Prediction& prediction, const RankClass& ranks, const ModelSpec& spec, const Scenario& scenario) {
  Index longest = 0;
  for (const BenchCase& bench_case : scenario.cases) longest = std::max(longest, bench_case.lengths.back());
  const Index weights = ranks.weight_bytes;
  const Index workspace = ranks.dry_run->compute_workspace_bytes(get_max_step_size(scenario.mode.is_gpu), longest);
  const Index page = spec.get_page_bytes(ranks.representative, scenario.mode.dtype);
  prediction.weight_bytes = std::max(prediction.weight_bytes, weights);
  prediction.workspace_bytes = std::max(prediction.workspace_bytes, workspace);
  prediction.page_bytes = std::max(prediction.page_bytes, page);

  std::optional<Index> budget = scenario.kv_memory;
  if (scenario.hardware) {
    budget =
        compute_kv_budget(scenario.hardware->get_memory_per_rank(prediction.tp_size) - weights - workspace, budget);
  }
  if (!budget || (page == 0 && *budget >= 0)) return;
  const Index page_count = *budget < 0 ? 0 : *budget / page;
  prediction.page_capacity = std::min(page_count, prediction.page_capacity.value_or(page_count));
}

}  // namespace

bool Prediction::fits_all_cases() const { return std::ranges::all_of(cases, &CasePrediction::fits); }

std::vector<RankClass> group_ranks(const ModelSpec& spec, int tp_size, const Scenario& scenario) {
  const std::vector<WeightClass> weights = spec.list_weight_classes(tp_size);
  std::map<std::vector<Index>, std::size_t> groups_by_shape;
  std::vector<RankClass> groups;
  for (Shard shard{0, tp_size, scenario.tensor_split}; shard.rank < tp_size; ++shard.rank) {
    std::vector shape{spec.get_page_bytes(shard, scenario.mode.dtype)};
    for (const auto& [weight, weight_count] : weights) {
      for (const TensorSegment& piece : weight.segments) shape.push_back(piece.get_local_size(shard));
    }
    const auto [entry, is_new] = groups_by_shape.try_emplace(std::move(shape), groups.size());
    if (is_new) groups.push_back({shard, 0, spec.get_weight_bytes(weights, shard, scenario.mode.dtype)});
    ++groups[entry->second].rank_count;
  }
  // A dry run constructs every expert, so the classes' dry runs are built concurrently.
  std::vector<std::future<void>> tasks;
  tasks.reserve(groups.size());
  for (RankClass& ranks : groups) {
    tasks.push_back(std::async(std::launch::async, [&] {
      ranks.dry_run = std::make_unique<DryRun>(spec, ranks.representative, scenario.mode);
    }));
  }
  for (std::future<void>& task : tasks) task.get();
  return groups;
}

Prediction predict_scenario(const ModelSpec& spec, int tp_size, const Scenario& scenario) {
  return predict_scenario(spec, group_ranks(spec, tp_size, scenario), scenario);
}

Prediction predict_scenario(const ModelSpec& spec, std::span<const RankClass> groups, const Scenario& scenario) {
  const int tp_size = groups.front().representative.size;
  Prediction result{.tp_size = tp_size,
                    .cache_groups = spec.get_cache_layout(groups.front().representative, scenario.mode.dtype).groups};
  for (const RankClass& ranks : groups) add_memory_usage(result, ranks, spec, scenario);
  for (const BenchCase& bench_case : scenario.cases) {
    const auto [required, requested] = compute_page_demand(bench_case, result.cache_groups, scenario.mode);
    const Index pages = std::max(required, std::min(requested, result.page_capacity.value_or(requested)));
    CasePrediction& case_prediction = result.cases.emplace_back(CasePrediction{
        .kv_bytes = pages * result.page_bytes, .fits = required <= result.page_capacity.value_or(required)});
    if (!case_prediction.fits || !scenario.hardware || !scenario.hardware->has_all_reduce(tp_size)) continue;
    case_prediction.seconds.emplace();
    for (const DryRunStep& step : plan_steps(bench_case, scenario.mode)) {
      case_prediction.seconds->add_scaled(predict_step_seconds(groups, step, *scenario.hardware), 1);
    }
  }
  return result;
}

}  // namespace rankwise
