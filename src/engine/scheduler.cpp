#include "engine/scheduler.hpp"

#include <algorithm>
#include <bit>
#include <ranges>
#include <utility>

#include "core/error.hpp"

namespace rankwise {
namespace {

/// A request is admitted only if all running sequences can grow by this many tokens, to avoid an immediate preemption.
constexpr Index kAdmissionHeadroom = kPageTokens;
constexpr Index kMaxShortPromptRows = 64;

}  // namespace

Scheduler::Scheduler(EngineLimits limits, RopeTables rope, Index vocabulary_size, bool pad_steps,
                     std::unique_ptr<DraftScheduler> draft_scheduler)
    : limits_(std::move(limits)),
      rope_(std::move(rope)),
      vocabulary_size_(vocabulary_size),
      pad_steps_(pad_steps),
      pool_(limits_.page_count, limits_.cache_groups.class_run_length),
      cost_model_(limits_.row_cost),
      draft_scheduler_(std::move(draft_scheduler)) {}

void Scheduler::submit_request(Request request) {
  request.validate(vocabulary_size_, limits_.context_length);
  const Index length = request.get_position_count(limits_.context_length);
  require(limits_.get_peak_page_count(length) <= limits_.page_count,
          "a sequence of {} tokens does not fit the KV cache of {}; shorten it, raise --kv-memory if it is set, or use "
          "more devices",
          length, limits_.get_token_capacity());
  // Cancelled requests are removed when they reach the front, and whenever the queue's size is a power of two.
  if (std::has_single_bit(waiting_.size())) std::erase_if(waiting_, std::mem_fn(&Sequence::is_finished));
  waiting_.push_back(std::make_shared<Sequence>(std::move(request), limits_, rope_, pool_, draft_scheduler_.get()));
}

std::optional<Step> Scheduler::schedule_step() {
  remove_finished_sequences();
  if (requires_results()) return std::nullopt;
  std::vector<SequencePointer> admitted = admit_sequences();
  std::vector<PageCopy> page_copies;
  for (const SequencePointer& sequence : admitted) counters_.reused_token_count += sequence->try_fork(page_copies);
  std::erase_if(admitted, std::mem_fn(&Sequence::is_awaiting_fork));
  std::vector<ScheduledChunk> scheduled = schedule_chunks(std::move(admitted));
  if (scheduled.empty()) return std::nullopt;
  const std::vector chunks(std::from_range,
                           scheduled | std::views::transform(&ScheduledChunk::chunk) | std::views::as_rvalue);
  Step step = pack_step(chunks, rope_, pad_steps_, page_copies);

  std::vector<PendingOutputs>& pending = steps_in_flight_.emplace_back();
  for (Range rows; const auto& [entry, chunk] : std::views::zip(scheduled, chunks)) {
    if (chunk.outputs.empty()) continue;
    rows = {rows.end, rows.end + std::ssize(chunk.outputs)};
    pending.push_back({entry.sequence, rows});
    entry.sequence->add_placeholder_token(rows.end - 1);
    // Steps run in order, so the next step may reuse the pages of a sequence whose last row is in this one.
    if (entry.sequence->is_fully_scheduled()) entry.sequence->release_pages();
  }
  return step;
}

bool Scheduler::requires_results() const {
  if (steps_in_flight_.empty()) return false;
  if (std::ranges::any_of(running_, &Sequence::is_fork_blocked_by_results)) return true;
  if (limits_.max_draft_length == 0 || running_.empty()) return false;
  const DraftCosts costs = cost_model_.get_costs(std::ssize(running_), std::ssize(running_));
  return std::ranges::any_of(running_, [&](const auto& sequence) { return sequence->requires_results(costs); });
}

std::vector<Scheduler::ScheduledChunk> Scheduler::schedule_chunks(std::vector<SequencePointer> admitted) {
  // Decodes take the budget first and short prompts next, so that neither waits for a long prompt. A preempted
  // sequence has no such priority, or it could starve the older one whose pages it needs, and be preempted forever.
  std::ranges::stable_sort(admitted, {}, [](const SequencePointer& sequence) {
    if (sequence->is_recomputing()) return std::pair(true, true);
    const Index row_count = sequence->get_pending_row_count();
    return std::pair(row_count > kMaxShortPromptRows, row_count != 1);
  });

  std::vector<ScheduledChunk> scheduled;
  StepBudget budget({limits_.max_row_count, limits_.max_output_count});
  for (const SequencePointer& sequence : admitted) {
    if (budget.is_exhausted()) break;
    scheduled.push_back({sequence, sequence->schedule_chunk(budget)});
  }
  if (limits_.max_draft_length > 0 && !scheduled.empty()) append_drafts(scheduled, budget);
  for (auto& [sequence, chunk] : scheduled) sequence->schedule_state(chunk);
  std::ranges::stable_partition(scheduled, [](const ScheduledChunk& entry) { return entry.chunk.tokens.size() == 1; });
  return scheduled;
}

void Scheduler::append_drafts(std::span<ScheduledChunk> scheduled, StepBudget& budget) {
  const Index row_count = limits_.max_row_count - budget.get_remaining().row_count;
  const DraftCosts costs = cost_model_.get_costs(row_count, std::ssize(scheduled));
  if (draft_scheduler_) {
    const Index spare_row_count = ceil_div(budget.get_remaining_decode_rows(), std::ssize(scheduled));
    std::vector<DraftSequence*> drafting;
    for (const auto& [sequence, chunk] : scheduled) {
      if (auto* const draft = sequence->begin_model_draft(chunk, spare_row_count, costs)) drafting.push_back(draft);
    }
    draft_scheduler_->run_draft_steps(std::move(drafting), cost_model_, row_count);
  }
  for (auto& [sequence, chunk] : scheduled) {
    counters_.drafted_token_count += sequence->append_draft(chunk, budget, costs);
  }
}

std::vector<Scheduler::SequencePointer> Scheduler::admit_sequences() {
  std::vector<SequencePointer> admitted;
  const auto count_missing_pages = [&admitted](Index extra_token_count) {
    Index total = 0;
    for (const SequencePointer& sequence : admitted) total += sequence->get_missing_page_count(extra_token_count);
    return total;
  };
  for (const SequencePointer& sequence : running_) {
    if (!sequence->is_fully_scheduled()) {
      counters_.reused_token_count += admitted.emplace_back(sequence)->update_pages();
    }
  }
  for (; count_missing_pages(0) > pool_.get_available_count(); admitted.pop_back()) {
    ++counters_.preemption_count;
    admitted.back()->release_pages();
    requeue_sequence(admitted.back());
  }

  Index reserved_page_count = count_missing_pages(kAdmissionHeadroom);
  for (; !waiting_.empty() && std::ssize(admitted) < limits_.max_running_sequences; waiting_.pop_front()) {
    const SequencePointer& next = waiting_.front();
    if (next->is_finished()) continue;
    const Index reused_token_count = next->update_pages();
    reserved_page_count += next->get_missing_page_count(kAdmissionHeadroom);
    if (reserved_page_count > pool_.get_available_count()) {
      if (reused_token_count > 0) next->release_pages();
      break;
    }
    counters_.reused_token_count += reused_token_count;
    next->select_fork_source(admitted);
    running_.push_back(admitted.emplace_back(next));
  }
  return admitted;
}

/// Moves a running sequence to the front of the queue. One that is already waiting keeps its position.
void Scheduler::requeue_sequence(SequencePointer sequence) {
  if (std::erase(running_, sequence) > 0) waiting_.push_front(std::move(sequence));
}

void Scheduler::remove_finished_sequences() {
  std::erase_if(running_, [](const SequencePointer& sequence) {
    if (!sequence->is_finished()) return false;
    sequence->release_pages();
    return true;
  });
}

std::vector<std::uint32_t> Scheduler::compute_token_masks(Index output_count) const {
  TokenMasks masks(output_count, vocabulary_size_);
  for (const auto& [sequence, output_rows] : steps_in_flight_.front()) sequence->add_token_masks(output_rows, masks);
  return std::move(masks).take_table();
}

void Scheduler::process_results(const StepResults& results) {
  const std::vector<PendingOutputs> pending = std::move(steps_in_flight_.front());
  steps_in_flight_.pop_front();
  if (limits_.max_draft_length > 0) cost_model_.record_step(results.time);
  for (const auto& [sequence, output_rows] : pending) {
    const Index accepted_before = sequence->get_stats().accepted_token_count;
    const bool is_finite = sequence->deliver_results(results, output_rows);
    counters_.accepted_token_count += sequence->get_stats().accepted_token_count - accepted_before;
    if (is_finite || !sequence->recover_from_nan()) continue;
    // The sequence restarts from its last delivered result, so its rows in flight are discarded.
    for (std::vector<PendingOutputs>& later : steps_in_flight_) {
      std::erase_if(later, [&](const PendingOutputs& outputs) { return outputs.sequence == sequence; });
    }
    requeue_sequence(sequence);
  }
  remove_finished_sequences();
}

SchedulerStats Scheduler::get_stats() const {
  SchedulerStats stats = counters_;
  stats.running_count = std::ssize(running_);
  stats.waiting_count = std::ssize(waiting_);
  stats.used_page_count = limits_.page_count - pool_.get_unreferenced_count();
  stats.evictable_page_count = pool_.get_evictable_count();
  return stats;
}

}  // namespace rankwise
