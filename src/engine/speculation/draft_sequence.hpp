#pragma once

#include <optional>
#include <span>
#include <vector>

#include "engine/kv_cache/sequence_pages.hpp"
#include "engine/limits.hpp"
#include "engine/speculation/acceptance_model.hpp"
#include "engine/speculation/lookup_drafter.hpp"
#include "engine/step.hpp"

namespace rankwise {

/// The state that all sequences of a draft model share.
struct DraftContext {
  EngineLimits limits;
  RopeTables rope;
  Index target_vocabulary_size = 0;
  PagePool pool{limits.page_count};
  AcceptanceModel acceptance;  ///< Over all sequences. A new sequence starts from it.
};

/// A sequence as the draft model sees it: the known tokens, the predictions that follow them, and their KV pages.
///
/// The cache is filled lazily, so a sequence that never drafts costs the draft model nothing. The sequence drafts by
/// lookup where that is expected to be faster, and where the draft model lacks the pages or the context length.
class DraftSequence {
 public:
  /// `request` has a `GenerateTask`, and fills at most `max_length` positions.
  DraftSequence(DraftContext& context, const Request& request, Index max_length);

  // In these three, `tokens` are the sequence's known tokens, which extend those of the previous call.

  /// Returns true if the draft model is likely to run for the next step.
  bool expects_model_draft(std::span<const Token> tokens, const DraftBudget& budget);
  /// Starts a draft, whose steps `DraftScheduler` runs. Returns false if it is not worth its cost.
  bool begin_model_draft(std::span<const Token> tokens, const TokenHistory& history, const DraftBudget& budget);
  /// Returns the predictions that are worth verifying, or else a lookup draft.
  std::vector<Token> propose_draft(std::span<const Token> tokens, DraftBudget budget);

  Index get_pending_row_count() const { return std::ssize(tokens_) - cached_length_; }
  /// Returns the chunk that predicts one more token, if that is worth `step_cost` and fits. If the chunk has an output,
  /// call `add_placeholder_token` next.
  std::optional<Chunk> schedule_chunk(StepBudget& budget, double step_cost);
  void add_placeholder_token(Index output_row) { tokens_.push_back(static_cast<Token>(-1 - output_row)); }
  /// Replaces the oldest placeholder.
  void deliver_prediction(Token token, double logprob);

  void release_pages();

 private:
  /// Includes the predictions in flight.
  Index get_prediction_count() const { return std::ssize(tokens_) - known_length_; }
  /// Scores the predictions against the new `tokens`, and rolls the cache back to the last correct one.
  void observe_tokens(std::span<const Token> tokens);
  void discard_predictions();
  void share_pages();
  /// Sets `budget_`, within the draft model's own limits, and returns true if a model draft is the fastest option.
  bool select_model_draft(DraftBudget budget);
  /// Plans within `budget`. The steps that predicted the existing tokens are spent; a further one costs `step_cost`.
  DraftPlan plan_model_draft(DraftBudget budget, double step_cost) const;

  DraftContext& context_;
  SamplingParams sampling_;
  std::vector<Token> stop_tokens_;
  Index prompt_length_;
  Index max_length_;
  SequencePages pages_;
  LookupDrafter lookup_;
  AcceptanceModel acceptance_;
  std::vector<Token> tokens_;  ///< `known_length_` known tokens, then the predictions, then placeholders.
  Index known_length_;
  Index cached_length_ = 0;            ///< Includes predictions.
  std::vector<double> probabilities_;  ///< Of each delivered prediction, under the draft model.
  DraftBudget budget_;                 ///< Of the current draft.
  TokenHistory history_;               ///< Includes the delivered predictions.
  bool has_nan_ = false;               ///< The draft model's logits were not finite, so it no longer runs.
};

}  // namespace rankwise
