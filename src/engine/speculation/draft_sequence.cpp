#include "engine/speculation/draft_sequence.hpp"

#include <algorithm>
#include <cmath>
#include <ranges>

namespace rankwise {
namespace {

/// A completion is expected to continue for this many tokens, or for as many as it has, if that is more.
constexpr Index kExpectedCompletionLength = 256;
/// Text that a lookup predicts is also easier than average for the draft model, so its mean speedup is scaled by this.
constexpr double kModelPreference = 1.25;

}  // namespace

DraftSequence::DraftSequence(DraftContext& context, const Request& request, Index max_length)
    : context_(context),
      sampling_(std::get<GenerateTask>(request.task).sampling),
      stop_tokens_(std::get<GenerateTask>(request.task).stop_tokens),
      prompt_length_(std::ssize(request.prompt)),
      max_length_(max_length),
      pages_(context.pool, context.limits.cache_groups, request.cache_namespace),
      acceptance_(context.acceptance),
      tokens_(request.prompt),
      known_length_(prompt_length_) {}

bool DraftSequence::expects_model_draft(std::span<const Token> tokens, const DraftBudget& budget) {
  observe_tokens(tokens);
  return get_prediction_count() > 0 || select_model_draft(budget);
}

bool DraftSequence::begin_model_draft(std::span<const Token> tokens, const TokenHistory& history,
                                      const DraftBudget& budget) {
  observe_tokens(tokens);
  if (!select_model_draft(budget)) return false;
  history_ = history;
  return true;
}

std::vector<Token> DraftSequence::propose_draft(std::span<const Token> tokens, DraftBudget budget) {
  observe_tokens(tokens);
  if (get_prediction_count() == 0) return lookup_(tokens, budget);
  budget.max_length = std::min({budget.max_length, budget_.max_length, get_prediction_count()});
  return {std::from_range, std::span(tokens_).subspan(known_length_, plan_model_draft(budget, 0).length)};
}

void DraftSequence::observe_tokens(std::span<const Token> tokens) {
  if (std::ssize(tokens) == known_length_) return;
  const std::span new_tokens = tokens.subspan(known_length_);
  if (probabilities_.empty()) {
    acceptance_.decay_mean_rate();
    context_.acceptance.decay_mean_rate();
  }
  for (const auto [token, probability] : std::views::zip(new_tokens, probabilities_)) {
    const bool is_correct = token == tokens_[known_length_];
    acceptance_.record_token(probability, is_correct);
    context_.acceptance.record_token(probability, is_correct);
    if (!is_correct) break;
    ++known_length_;
  }
  // The row of the last known token is computed again, for its logits.
  known_length_ = std::min(known_length_, std::ssize(tokens) - 1);
  discard_predictions();
  tokens_.append_range(tokens.subspan(known_length_));
  known_length_ = std::ssize(tokens);
}

void DraftSequence::discard_predictions() {
  tokens_.resize(known_length_);
  probabilities_.clear();
  if (cached_length_ <= known_length_) return;
  cached_length_ = known_length_;
  pages_.resize(cached_length_);
}

/// Shares only pages that end before the last known token.
void DraftSequence::share_pages() {
  if (!context_.limits.shares_pages()) return;
  const auto get_rope_table_id = [this](Index /*position*/) { return context_.rope.get_table_id(1); };
  cached_length_ = pages_.share_pages(std::span(tokens_).first(known_length_ - 1), get_rope_table_id, cached_length_);
}

void DraftSequence::release_pages() {
  if (has_nan_) {
    pages_.invalidate_inserted_pages();
    pages_.invalidate_reused_pages();
  } else if (cached_length_ > 0) {
    share_pages();
  }
  pages_.release_all_pages();
  cached_length_ = 0;
  discard_predictions();
}

bool DraftSequence::select_model_draft(DraftBudget budget) {
  const Index position = known_length_ - 1;
  const Index end = std::min(context_.limits.max_sequence_length, position + budget.max_length);
  // The draft model keeps to its first RoPE table, so that its cached keys stay valid.
  if (has_nan_ || end <= position || context_.rope.get_table_id(end) != context_.rope.get_table_id(1)) return false;
  budget.max_length = context_.limits.cache_groups.find_chunk_end({position, end}) - position;
  budget_ = budget;
  share_pages();
  const bool has_fixed_length = budget.costs.draft_step == 0;
  if (has_fixed_length) return true;

  // The tokens that the draft model has not computed yet are amortized over the rest of the completion.
  const Index remaining_length =
      std::min(max_length_ - position, std::max(kExpectedCompletionLength, known_length_ - prompt_length_));
  const double prefill_cost = budget.costs.draft_prefill_row * static_cast<double>(position - cached_length_) /
                              static_cast<double>(remaining_length);
  const DraftPlan plan = plan_model_draft(budget, budget.costs.draft_step);
  const double speedup = 1 / (1 / plan.speedup + prefill_cost);
  return speedup > 1 && kModelPreference * speedup > lookup_.plan_lookup(tokens_, budget).speedup;
}

DraftPlan DraftSequence::plan_model_draft(DraftBudget budget, double step_cost) const {
  const Index prediction_count = get_prediction_count();
  for (double& cost : budget.costs.tokens | std::views::drop(prediction_count)) cost += step_cost;
  const auto get_acceptance_rate = [&](Index i) {
    return i < std::ssize(probabilities_) ? acceptance_.get_rate(probabilities_[i]) : acceptance_.get_mean_rate();
  };
  return plan_draft(budget, get_acceptance_rate, static_cast<double>(prediction_count) * budget.costs.draft_step);
}

std::optional<Chunk> DraftSequence::schedule_chunk(StepBudget& budget, double step_cost) {
  if (budget.is_exhausted() || plan_model_draft(budget_, step_cost).length <= get_prediction_count()) return {};
  share_pages();  // Before the pages expire.
  pages_.release_expired_pages(std::min(cached_length_, known_length_ - 1));
  const Index length = std::ssize(tokens_);
  const Index end = context_.limits.cache_groups.find_chunk_end(
      {cached_length_, std::min(length, cached_length_ + budget.get_remaining().row_count)});
  if (!pages_.can_resize(end)) return {};
  budget.allocate_chunk(end - cached_length_, length - 1 - cached_length_);
  Chunk chunk{.tokens = {tokens_.begin() + cached_length_, tokens_.begin() + end},
              .first_position = cached_length_,
              .page_tables = pages_.get_tables(),
              .rope_table_id = context_.rope.get_table_id(1)};
  cached_length_ = end;
  pages_.resize(end);
  chunk.state_table = pages_.make_state_table(chunk.get_positions(), known_length_);
  if (end < length) {
    // A long prefill continues in the next draft, so that it does not delay the other sequences.
    if (budget.is_exhausted()) budget_.max_length = 0;
    return chunk;
  }
  // The noise is that of the target model's sample at this position.
  chunk.outputs.push_back({.sampling_state = make_sampling_state(sampling_, length), .history = history_});
  chunk.flags = {.needs_logprobs = true, .needs_penalties = history_.changes_logits()};
  chunk.flags.add_sampling(chunk.outputs.back().sampling_state);
  return chunk;
}

void DraftSequence::deliver_prediction(Token token, double logprob) {
  const Index index = std::ssize(probabilities_);
  has_nan_ |= !std::isfinite(logprob);
  tokens_[known_length_ + index] = token;
  probabilities_.push_back(has_nan_ ? 0 : std::exp(logprob));
  history_.add_token(token);
  // A draft token is an input of the target model, which never needs the row of a stop token.
  if (has_nan_ || token >= context_.target_vocabulary_size || std::ranges::contains(stop_tokens_, token)) {
    budget_.max_length = std::min(budget_.max_length, index);
  }
}

}  // namespace rankwise
