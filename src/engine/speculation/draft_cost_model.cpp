#include "engine/speculation/draft_cost_model.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>

namespace rankwise {
namespace {

// Logarithms are to base 2.
constexpr double kMinSlope = 0.01;
constexpr double kSlopeLearningRate = 0.2;
constexpr double kRatioLearningRate = 0.1;
/// Bounds the effect of an outlier, such as a step that captures a CUDA graph or that the system preempts.
constexpr double kMaxLogError = 0.5;
constexpr double kCostDecayPerStep = 0.002;

double clamp_log_error(double error) { return std::clamp(error, -kMaxLogError, kMaxLogError); }

}  // namespace

DraftCostModel::DraftCostModel(double row_cost) : row_cost_(row_cost) {
  const auto get_initial_time = [&](double row_count) { return 1 + row_cost * (row_count - 1); };
  for (double row_count = 1; double& slope : initial_slopes_) {
    slope = std::log2(get_initial_time(2 * row_count) / get_initial_time(row_count));
    row_count *= 2;
  }
  slopes_ = initial_slopes_;
}

DraftCosts DraftCostModel::get_costs(Index row_count, Index drafting_count) const {
  if (row_cost_ == 0) return {};
  const double step_time = predict_relative_time(row_count);
  const double draft_scale = std::exp2(log_draft_step_ratio_) * static_cast<double>(row_count) / step_time;
  DraftCosts costs{
      .draft_step = draft_scale * predict_relative_time(drafting_count) / static_cast<double>(drafting_count),
      .draft_prefill_row = draft_scale * row_cost_};
  double previous_time = step_time;
  for (const auto [index, cost] : std::views::enumerate(costs.tokens)) {
    const double time = predict_relative_time(row_count * (index + 2));
    cost = (time - previous_time) / step_time;
    previous_time = time;
  }
  return costs;
}

void DraftCostModel::record_step(const StepTime& time) {
  const bool has_prefill = time.shape.output_count < time.shape.row_count;
  if (has_prefill || time.seconds <= 0) return;
  const auto get_batch_size = [](const StepTime& step) { return get_padded_row_count(step.shape.sequence_count); };
  if (last_step_ && get_batch_size(*last_step_) == get_batch_size(time)) fit_slopes(*last_step_, time);
  last_step_ = time;

  for (const auto [slope, initial_slope] : std::views::zip(slopes_, initial_slopes_)) {
    slope = std::lerp(slope, initial_slope, kCostDecayPerStep);
  }
  log_draft_step_ratio_ = std::lerp(log_draft_step_ratio_, kInitialLogDraftStepRatio, kCostDecayPerStep);
}

void DraftCostModel::record_draft_step(const StepTime& time) {
  if (!last_step_ || !time.shape.is_draft_decode() || time.seconds <= 0) return;
  const double target_seconds = last_step_->seconds * predict_relative_time(time.shape.sequence_count) /
                                predict_relative_time(last_step_->shape.row_count);
  log_draft_step_ratio_ +=
      kRatioLearningRate * clamp_log_error(std::log2(time.seconds / target_seconds) - log_draft_step_ratio_);
}

DraftCostModel::Slopes DraftCostModel::get_doublings(Index row_count) {
  Slopes doublings;
  for (double remaining = std::log2(static_cast<double>(row_count)); double& fraction : doublings) {
    fraction = std::clamp(remaining--, 0.0, 1.0);
  }
  return doublings;
}

double DraftCostModel::predict_relative_time(Index row_count) const {
  return std::exp2(std::inner_product(slopes_.begin(), slopes_.end(), get_doublings(row_count).begin(), 0.0));
}

/// One update of a normalized least-mean-squares filter.
void DraftCostModel::fit_slopes(const StepTime& first, const StepTime& second) {
  Slopes gradient;
  std::ranges::transform(get_doublings(second.shape.row_count), get_doublings(first.shape.row_count), gradient.begin(),
                         std::minus{});
  const auto dot_gradient = [&](const Slopes& values) {
    return std::inner_product(values.begin(), values.end(), gradient.begin(), 0.0);
  };
  const double error = clamp_log_error(std::log2(second.seconds / first.seconds) - dot_gradient(slopes_));
  const double step_size = kSlopeLearningRate * error / (1 + dot_gradient(gradient));
  for (const auto [slope, derivative] : std::views::zip(slopes_, gradient)) {
    slope = std::clamp(slope + step_size * derivative, kMinSlope, 1.0);
  }
}

}  // namespace rankwise
