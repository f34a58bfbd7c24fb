#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "engine/speculation/draft_cost_model.hpp"
#include "engine/speculation/draft_sequence.hpp"

namespace rankwise {

/// Batches the draft model's steps. Each step predicts one token for every sequence whose draft is worth extending.
class DraftScheduler {
 public:
  /// Launches the step, if there is one. Returns its results, or with asynchronous scheduling the previous step's.
  using StepExecutor = std::function<std::optional<StepResults>(std::optional<Step>)>;

  DraftScheduler(EngineLimits limits, RopeTables rope, Index target_vocabulary_size, bool pad_steps,
                 StepExecutor execute_step);

  /// The result must not outlive this scheduler.
  std::unique_ptr<DraftSequence> make_sequence(const Request& request, Index max_length) {
    return std::make_unique<DraftSequence>(context_, request, max_length);
  }
  /// Completes the drafts that `sequences` have begun, for a step of the target model with `row_count` other rows.
  void run_draft_steps(std::vector<DraftSequence*> sequences, DraftCostModel& cost_model, Index row_count);

  Index get_used_page_count() const { return context_.limits.page_count - context_.pool.get_unreferenced_count(); }

 private:
  /// Returns the next step, if any, and fills `output_owners` with the sequence of each of its output rows.
  std::optional<Step> schedule_step(std::span<DraftSequence* const> sequences, double step_cost,
                                    std::vector<DraftSequence*>& output_owners) const;

  DraftContext context_;
  bool pad_steps_;
  StepExecutor execute_step_;
};

}  // namespace rankwise
