#pragma once

#include <array>
#include <optional>

#include "engine/speculation/drafter.hpp"
#include "engine/step.hpp"

namespace rankwise {

/// Predicts the cost of drafting from the measured times of earlier steps.
///
/// The logarithm of a step's time is piecewise linear in that of its row count, with a slope for each doubling: near
/// zero while the step is memory-bound, and one when it is compute-bound. The slopes are fitted to the ratios of
/// consecutive steps, in which the context length and the machine's load cancel. Every estimate decays slowly towards
/// its initial value, so that one that has disabled drafting is eventually measured again.
class DraftCostModel {
 public:
  /// See `EngineLimits::row_cost`. If it is zero, so is every cost.
  explicit DraftCostModel(double row_cost);

  /// Returns the costs in a step of `row_count` rows besides drafts, if every row gets an equal number of draft tokens,
  /// and `drafting_count` sequences share each step of the draft model.
  DraftCosts get_costs(Index row_count, Index drafting_count) const;

  void record_step(const StepTime& time);
  void record_draft_step(const StepTime& time);

 private:
  static constexpr double kInitialLogDraftStepRatio = -3;
  using Slopes = std::array<double, 24>;

  /// Returns the fraction of each doubling that lies between one row and `row_count`.
  static Slopes get_doublings(Index row_count);
  /// Returns the time of a step of `row_count` rows, relative to a step of one row.
  double predict_relative_time(Index row_count) const;
  void fit_slopes(const StepTime& first, const StepTime& second);

  double row_cost_;
  Slopes initial_slopes_{};
  Slopes slopes_{};
  /// Log2 of the ratio of a draft model's step time to the target model's, at equal batch sizes.
  double log_draft_step_ratio_ = kInitialLogDraftStepRatio;
  std::optional<StepTime> last_step_;
};

}  // namespace rankwise
