#include "engine/speculation/draft_scheduler.hpp"

#include <algorithm>
#include <deque>
#include <ranges>
#include <utility>

namespace rankwise {

DraftScheduler::DraftScheduler(EngineLimits limits, RopeTables rope, Index target_vocabulary_size, bool pad_steps,
                               StepExecutor execute_step)
    : context_{std::move(limits), std::move(rope), target_vocabulary_size},
      pad_steps_(pad_steps),
      execute_step_(std::move(execute_step)) {}

void DraftScheduler::run_draft_steps(std::vector<DraftSequence*> sequences, DraftCostModel& cost_model,
                                     Index row_count) {
  if (sequences.empty()) return;
  // Decodes take the budget first, so that none waits for a prefill.
  std::ranges::stable_sort(sequences, {}, &DraftSequence::get_pending_row_count);
  std::deque<std::vector<DraftSequence*>> steps_in_flight;
  Index drafting_count = std::ssize(sequences);
  while (true) {
    std::vector<DraftSequence*> output_owners;
    std::optional<Step> step =
        schedule_step(sequences, cost_model.get_costs(row_count, drafting_count).draft_step, output_owners);
    if (step) {
      drafting_count = std::max<Index>(1, std::ssize(output_owners));
      steps_in_flight.push_back(std::move(output_owners));
    }
    if (steps_in_flight.empty()) return;
    const std::optional<StepResults> results = execute_step_(std::move(step));
    if (!results) continue;
    cost_model.record_draft_step(results->time);
    for (const auto [sequence, sample, logprobs] :
         std::views::zip(steps_in_flight.front(), results->samples, results->logprobs)) {
      sequence->deliver_prediction(unpack_token(sample), logprobs.logprob);
    }
    steps_in_flight.pop_front();
  }
}

std::optional<Step> DraftScheduler::schedule_step(std::span<DraftSequence* const> sequences, double step_cost,
                                                  std::vector<DraftSequence*>& output_owners) const {
  std::vector<DraftSequence*> owners;
  std::vector<Chunk> chunks;
  StepBudget budget({context_.limits.max_row_count, context_.limits.max_output_count});
  Index decode_count = 0;
  for (DraftSequence* const sequence : sequences) {
    std::optional<Chunk> chunk = sequence->schedule_chunk(budget, step_cost);
    if (!chunk) continue;
    const Index index = chunk->tokens.size() == 1 ? decode_count++ : std::ssize(chunks);
    chunks.insert(chunks.begin() + index, std::move(*chunk));
    owners.insert(owners.begin() + index, sequence);
  }
  if (chunks.empty()) return std::nullopt;
  for (const auto [sequence, chunk] : std::views::zip(owners, chunks)) {
    if (chunk.outputs.empty()) continue;
    sequence->add_placeholder_token(std::ssize(output_owners));
    output_owners.push_back(sequence);
  }
  return pack_step(chunks, context_.rope, pad_steps_);
}

}  // namespace rankwise
