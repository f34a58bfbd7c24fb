#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "engine/sequence.hpp"

namespace rankwise {

/// A scheduler's gauges and cumulative counters.
struct SchedulerStats {
  Index running_count = 0;
  Index waiting_count = 0;
  Index used_page_count = 0;
  Index evictable_page_count = 0;  ///< Unreferenced pages in the prefix cache.
  Index preemption_count = 0;
  Index reused_token_count = 0;  ///< Found in the prefix cache instead of computed.
  Index drafted_token_count = 0;
  Index accepted_token_count = 0;  ///< Draft tokens that equaled the model's samples.
};

/// Continuous batching with chunked prefill. Requests are admitted in order, as soon as there is a batch slot and there
/// are pages for their known tokens. When pages run out, the newest sequence is preempted and later recomputed.
/// It may schedule one step ahead of the results, with placeholders for the tokens that are in flight, unless a
/// sequence `requires_results`. Drafts take the rows and pages that a step leaves unused.
class Scheduler {
 public:
  /// `draft_scheduler` is null without a draft model.
  Scheduler(EngineLimits limits, RopeTables rope, Index vocabulary_size, bool pad_steps,
            std::unique_ptr<DraftScheduler> draft_scheduler = nullptr);
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;
  ~Scheduler() = default;

  void submit_request(Request request);
  /// Returns the next step, or nothing if there is no work until more results or requests arrive. It first runs the
  /// draft model, whose tokens the step verifies.
  std::optional<Step> schedule_step();
  /// Returns the `MaskLogitsOp::table` of the only step in flight, which has `output_count` outputs.
  std::vector<std::uint32_t> compute_token_masks(Index output_count) const;
  /// Delivers the results of the oldest step in flight.
  void process_results(const StepResults& results);

  void clear_prefix_cache() { pool_.clear_prefixes(); }
  SchedulerStats get_stats() const;

 private:
  using SequencePointer = std::shared_ptr<Sequence>;

  struct ScheduledChunk {
    SequencePointer sequence;
    Chunk chunk;
  };
  struct PendingOutputs {
    SequencePointer sequence;
    Range output_rows;
  };

  /// Returns the sequences that have rows to schedule, oldest first. The pool has enough pages for all of them.
  std::vector<SequencePointer> admit_sequences();
  /// Divides a step among `admitted`. The result starts with the chunks of one row.
  std::vector<ScheduledChunk> schedule_chunks(std::vector<SequencePointer> admitted);
  void append_drafts(std::span<ScheduledChunk> scheduled, StepBudget& budget);
  bool requires_results() const;
  void requeue_sequence(SequencePointer sequence);
  void remove_finished_sequences();

  EngineLimits limits_;
  RopeTables rope_;
  Index vocabulary_size_;
  bool pad_steps_;
  PagePool pool_;
  DraftCostModel cost_model_;
  std::unique_ptr<DraftScheduler> draft_scheduler_;
  std::deque<SequencePointer> waiting_;
  std::vector<SequencePointer> running_;                     ///< Oldest first.
  std::deque<std::vector<PendingOutputs>> steps_in_flight_;  ///< Oldest first.
  SchedulerStats counters_;                                  ///< Without the gauges.
};

}  // namespace rankwise
