#pragma once

#include <memory>
#include <set>

#include "engine/kv_cache/sequence_pages.hpp"
#include "engine/limits.hpp"
#include "engine/request.hpp"
#include "engine/sampling/token_history.hpp"
#include "engine/sampling/token_masks.hpp"
#include "engine/speculation/draft_scheduler.hpp"
#include "engine/step.hpp"

namespace rankwise {

/// A request in progress: its tokens, its pages, and the positions that have been scheduled and delivered.
/// Its pages may be released at any time. It then recomputes them, and continues from the same position.
///
/// A decode may append draft tokens to its one row. Their rows are uncommitted: no length below counts them until the
/// model's samples confirm them, so neither the prefix cache nor window eviction sees a rejected token.
class Sequence {
 public:
  /// `draft_scheduler` is null without a draft model.
  Sequence(Request request, const EngineLimits& limits, const RopeTables& rope, PagePool& pool,
           DraftScheduler* draft_scheduler);

  /// Returns true if the request will receive no more results.
  bool is_finished() const { return is_finished_ || request_.cancellation.stop_requested(); }
  /// Returns true once the final position is scheduled. The sequence then needs no KV pages and no batch slot.
  bool is_fully_scheduled() const { return scheduled_length_ == max_length_; }

  /// Returns true until the sequence has recomputed the positions whose pages it released.
  bool is_recomputing() const { return cached_length_ < released_length_; }

  /// Returns true if the results in flight must be delivered before the sequence is scheduled again, because they
  /// verify a draft, or because a draft that must follow them is likely to be worth its `costs`.
  bool requires_results(const DraftCosts& costs);
  const RequestStats& get_stats() const { return *request_.stats; }

  /// Shares pages with the prefix cache and releases expired ones. Call it before each `schedule_chunk`.
  /// Returns the number of tokens that it found in the prefix cache.
  Index update_pages();
  /// Returns the number of further pages needed for the known tokens and `extra_token_count` more.
  Index get_missing_page_count(Index extra_token_count) const;
  /// Returns the maximum size of the next chunk.
  Index get_pending_row_count() const;
  /// Schedules as many pending rows as `budget` allows. The chunk is valid until the sequence next changes.
  Chunk schedule_chunk(StepBudget& budget);
  /// If that chunk is a decode, and the draft model is worth running for it, returns what `DraftScheduler` must run.
  DraftSequence* begin_model_draft(const Chunk& chunk, Index spare_row_count, const DraftCosts& costs);
  /// If that chunk is a decode, appends as many draft tokens as `budget` and the free pages allow. Returns their count.
  Index append_draft(Chunk& chunk, StepBudget& budget, const DraftCosts& costs);
  /// Completes that chunk if the model has a tiled state. Its snapshots take pages that the step leaves unused.
  void schedule_state(Chunk& chunk);
  /// If that chunk samples a token, appends a placeholder by which the next step reads it from `output_row`.
  void add_placeholder_token(Index output_row);
  /// Adds the masks of that chunk's `output_rows`, if the request has any. Earlier results must have been delivered.
  void add_token_masks(Range output_rows, TokenMasks& masks) const;
  void release_pages();

  /// On admission: selects the one of `candidates` that has yet to compute the longest prefix of this prompt, if any.
  void select_fork_source(std::span<const std::shared_ptr<Sequence>> candidates);
  /// Returns true while the sequence waits for that prefix, and must not be scheduled.
  bool is_awaiting_fork() const { return fork_source_ != nullptr; }
  /// Returns true if the prefix is scheduled, but its logprobs, which this sequence needs, are still in flight.
  bool is_fork_blocked_by_results() const;
  /// Takes over the prefix if it is ready, and stops waiting if it never will be. The next step must perform the
  /// `copies` that this appends. Returns the number of tokens that the sequence skipped.
  Index try_fork(std::vector<PageCopy>& copies);

  /// Passes the results of a chunk's `output_rows` to the request, commits the draft's accepted rows, and rolls back
  /// the others. Returns false, and passes nothing more, at a row whose logits are not finite.
  bool deliver_results(const StepResults& results, Range output_rows);
  /// Handles such logits: releases the pages, and removes those that this sequence wrote from the prefix cache.
  /// Returns true if the sequence must be scheduled again, and otherwise fails the request.
  bool recover_from_nan();

 private:
  Index get_token_count() const { return std::ssize(request_.prompt); }
  Index get_rope_table_id(Index position) const { return rope_.get_table_id(std::max(rope_length_, position + 1)); }
  /// Returns the end of the longest leading part of `positions` that one chunk may hold.
  Index find_chunk_end(Range positions) const;
  /// Returns the prompt and the delivered tokens.
  std::span<const Token> get_known_tokens() const;
  /// Returns zero unless `chunk` decodes the last known token.
  Index get_max_draft_length(const Chunk& chunk, Index spare_row_count) const;
  /// Returns the drafter's proposal to follow the delivered tokens; empty if the sequence does not speculate.
  std::vector<Token> propose_draft(const DraftBudget& budget);
  /// Adds the output of the row at `position`, which holds the last of `draft_tokens` if there are any.
  void add_output_row(Chunk& chunk, Index position, std::span<const Token> draft_tokens = {}) const;
  void deliver_row(const StepResults& results, Index row);
  void commit_draft_row();
  bool has_finite_logits(const StepResults& results, Index row) const;
  void deliver_token(const GenerateTask& task, Token token);
  bool shares_pages() const;
  void share_pages();
  void share_pages_until(Index length);
  void fail_request();
  bool can_fork() const { return request_.shares_prefill && !is_isolated_ && !is_finished() && !is_fully_scheduled(); }
  /// Returns the number of leading positions that `source` can compute for this sequence.
  Index get_fork_length(const Sequence& source) const;

  Request request_;  ///< Its prompt grows by each sampled token, and by a placeholder for one that is in flight.
  const EngineLimits& limits_;
  const RopeTables& rope_;
  SequencePages pages_;
  TokenHistory history_;  ///< Of the tokens that have been delivered.
  Index prompt_length_;
  Index max_length_;         ///< The number of positions that it fills, unless it stops early.
  Index rope_length_;        ///< Earlier positions use the RoPE table of this length, and later ones that of their own.
  Index cached_length_;      ///< The number of committed positions in the KV cache, once the steps in flight end.
  Index reused_length_ = 0;  ///< The number of them that came from the prefix cache.
  Index scheduled_length_;   ///< The next position whose logits must be scheduled. Earlier ones only fill the cache.
  Index delivered_length_;   ///< The position whose results come next.
  Index released_length_ = 0;                      ///< The maximum of `cached_length_` at a release of the pages.
  std::vector<Token> draft_;                       ///< The draft tokens in flight.
  std::unique_ptr<DraftSequence> draft_sequence_;  ///< Set if it drafts with the draft model.
  bool has_drafted_ = false;
  bool is_finished_ = false;
  bool is_isolated_ = false;  ///< It has had NaN logits, and no longer uses the prefix cache or drafts.

  std::shared_ptr<Sequence> fork_source_;
  Index fork_length_ = 0;
  bool has_forked_ = false;
  std::set<Index> fork_positions_;         ///< Where other sequences fork from this one, so that its chunks end there.
  std::vector<Logprobs> prompt_logprobs_;  ///< Those delivered so far, kept for forks.
};

}  // namespace rankwise
