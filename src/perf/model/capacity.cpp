#include "perf/model/capacity.hpp"

#include <algorithm>
#include <ranges>

namespace rankwise {
namespace {

double get_first_case_seconds(const Prediction* prediction) {
  return prediction->cases.front().seconds.value().get_total();
}

double get_pages_per_rank(const Prediction* prediction) {
  return static_cast<double>(prediction->page_capacity.value_or(0)) / prediction->tp_size;
}

}  // namespace

SizeRecommendation recommend_tp_size(std::span<const Prediction> predictions) {
  std::vector<const Prediction*> candidates;
  for (const Prediction& prediction : predictions) {
    if (prediction.fits_all_cases() && prediction.cases.front().seconds) candidates.push_back(&prediction);
  }
  if (candidates.empty()) {
    const auto smallest = std::ranges::find_if(predictions, &Prediction::fits_all_cases);
    return {smallest == predictions.end() ? nullptr : &*smallest};
  }
  const double min_seconds = std::ranges::min(candidates | std::views::transform(get_first_case_seconds));
  std::erase_if(candidates,
                [&](const Prediction* size) { return get_first_case_seconds(size) > kTieFactor * min_seconds; });
  const double max_pages = std::ranges::max(candidates | std::views::transform(get_pages_per_rank));
  const Prediction* recommended = *std::ranges::find_if(
      candidates, [&](const Prediction* size) { return kTieFactor * get_pages_per_rank(size) >= max_pages; });
  return {recommended, recommended == candidates.front() ? nullptr : candidates.front()};
}

Deployment predict_deployment(const ModelSpec& spec, int tp_size, Scenario scenario, const DeploymentTarget& target) {
  const Index context_length = scenario.cases.front().lengths.back();
  const std::vector<RankClass> groups = group_ranks(spec, tp_size, scenario);
  const auto predict_batch = [&](Index batch_size) {
    scenario.cases = {BenchCase(fmt::format("decode:{}:{}", batch_size, context_length))};
    return predict_scenario(spec, groups, scenario);
  };
  const auto find_violated_limit = [&](Index batch_size) -> std::optional<BatchLimit> {
    const CasePrediction step = predict_batch(batch_size).cases.front();
    if (!step.fits) return BatchLimit::kv_capacity;
    if (target.max_step_seconds && step.seconds.value().get_total() > *target.max_step_seconds) {
      return BatchLimit::latency;
    }
    return std::nullopt;
  };

  // Time and memory grow with the batch size, so a binary search finds the largest valid one.
  const Index max_batch_size = get_max_step_size(scenario.mode.is_gpu).output_count;
  const auto batch_sizes = std::views::iota(1, static_cast<int>(max_batch_size) + 1);
  Deployment deployment{.tp_size = tp_size, .replica_count = target.device_count / tp_size};
  deployment.batch_size =
      std::ranges::partition_point(batch_sizes, [&](int size) { return !find_violated_limit(size); }) -
      batch_sizes.begin();
  if (deployment.batch_size < max_batch_size) deployment.limit = find_violated_limit(deployment.batch_size + 1).value();

  const Prediction prediction = predict_batch(std::max<Index>(1, deployment.batch_size));
  deployment.total_page_count = deployment.replica_count * prediction.page_capacity.value_or(0);
  deployment.cache_groups = prediction.cache_groups;
  deployment.step_seconds = prediction.cases.front().seconds.transform(&TimeBreakdown::get_total);
  if (deployment.step_seconds) {
    deployment.tokens_per_second =
        static_cast<double>(deployment.replica_count * deployment.batch_size) / *deployment.step_seconds;
  }
  return deployment;
}

const Deployment* recommend_deployment(std::span<const Deployment> deployments) {
  double max_throughput = 0;
  for (const Deployment& deployment : deployments) {
    max_throughput = std::max(max_throughput, deployment.tokens_per_second);
  }
  if (max_throughput == 0) return nullptr;
  auto candidates = deployments | std::views::filter([&](const Deployment& deployment) {
                      return kTieFactor * deployment.tokens_per_second >= max_throughput;
                    });
  return &*std::ranges::max_element(candidates, {}, &Deployment::total_page_count);
}

}  // namespace rankwise
