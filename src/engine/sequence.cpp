#include "engine/sequence.hpp"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

#include "core/error.hpp"

namespace rankwise {
namespace {

Index get_first_output_position(const Request& request) {
  return std::max(request.assumed_cached_length, request.needs_all_logits() ? 0 : std::ssize(request.prompt) - 1);
}

}  // namespace

Sequence::Sequence(Request request, const EngineLimits& limits, const RopeTables& rope, PagePool& pool,
                   DraftScheduler* draft_scheduler)
    : request_(std::move(request)),
      limits_(limits),
      rope_(rope),
      pages_(pool, limits.cache_groups, request_.cache_namespace),
      prompt_length_(get_token_count()),
      max_length_(request_.get_position_count(limits.context_length)),
      rope_length_(prompt_length_),
      cached_length_(request_.assumed_cached_length),
      scheduled_length_(get_first_output_position(request_)),
      delivered_length_(scheduled_length_) {
  if (const auto* generate = std::get_if<GenerateTask>(&request_.task)) {
    history_ = {generate->sampling, request_.prompt};
    if (draft_scheduler != nullptr && !generate->drafter) {
      draft_sequence_ = draft_scheduler->make_sequence(request_, max_length_);
    }
  }
  if (!request_.stats) request_.stats = std::make_shared<RequestStats>();
}

bool Sequence::requires_results(const DraftCosts& costs) {
  if (!draft_.empty()) return true;
  const bool has_token_in_flight = request_.prompt.back() < 0;
  if (!has_token_in_flight || is_fully_scheduled() || is_isolated_) return false;
  const DraftBudget budget{limits_.max_draft_length, costs};
  return (draft_sequence_ && draft_sequence_->expects_model_draft(get_known_tokens(), budget)) ||
         !propose_draft(budget).empty();
}

Index Sequence::update_pages() {
  if (rope_.requires_recompute()) {
    if (rope_.get_table_id(get_token_count()) != rope_.get_table_id(rope_length_)) release_pages();
    rope_length_ = get_token_count();
  }
  const Index computed_length = cached_length_;
  share_pages();
  pages_.release_used_snapshots();
  pages_.release_expired_pages(cached_length_);
  reused_length_ += cached_length_ - computed_length;
  return cached_length_ - computed_length;
}

bool Sequence::shares_pages() const {
  return limits_.shares_pages() && request_.assumed_cached_length == 0 && !is_isolated_;
}

void Sequence::share_pages() {
  if (!shares_pages()) return;
  const Index state_page_count = limits_.cache_groups.get_state_page_count();
  if (state_page_count == 0) return share_pages_until(scheduled_length_);

  // A recurrent state skips tokens only up to a snapshot, which the sequence references in addition to its own pages.
  share_pages_until(cached_length_);
  if (scheduled_length_ <= cached_length_) return;
  if (limits_.get_peak_page_count(max_length_) + state_page_count > limits_.page_count) return;
  const Index snapshot_length = pages_.find_snapshot_length(std::span(request_.prompt).first(scheduled_length_),
                                                            std::bind_front(&Sequence::get_rope_table_id, this));
  if (snapshot_length <= cached_length_) return;
  share_pages_until(snapshot_length);
  pages_.restore_snapshot();
}

/// Shares only pages that earlier steps filled, as `PagedAttentionOp` requires.
void Sequence::share_pages_until(Index length) {
  // This runs in every step, and `std::function` would allocate for a `bind_front`.
  const auto get_table_id = [this](Index position) { return get_rope_table_id(position); };
  cached_length_ = pages_.share_pages(std::span(request_.prompt).first(length), get_table_id, cached_length_);
}

void Sequence::release_pages() {
  if (draft_sequence_) draft_sequence_->release_pages();
  if (cached_length_ == 0) return;
  released_length_ = std::max(released_length_, cached_length_);
  share_pages();
  pages_.release_all_pages();
  cached_length_ = reused_length_ = 0;
}

Index Sequence::get_missing_page_count(Index extra_token_count) const {
  const Index length = std::min(max_length_, get_token_count() + extra_token_count);
  const KvCacheGroups& groups = limits_.cache_groups;
  const Index peak_page_count = groups.get_peak_page_count({cached_length_, length}, limits_.max_row_count);
  return groups.get_reservation(peak_page_count - pages_.get_page_count());
}

Index Sequence::get_pending_row_count() const {
  Index end = std::min({max_length_, get_token_count(), request_.max_prefill_length.value_or(max_length_)});
  if (const auto fork = fork_positions_.upper_bound(cached_length_); fork != fork_positions_.end()) {
    end = std::min(end, *fork);
  }
  return end <= cached_length_ + 1 ? 1 : find_chunk_end({cached_length_, end}) - cached_length_;
}

/// The rows of a chunk use one RoPE table, and the same page tables.
Index Sequence::find_chunk_end(Range positions) const {
  const auto candidates = std::views::iota(positions.begin, limits_.cache_groups.find_chunk_end(positions));
  const Index rope_table_id = get_rope_table_id(positions.begin);
  const auto has_same_table = [&](Index position) { return get_rope_table_id(position) == rope_table_id; };
  return positions.begin +
         static_cast<Index>(std::ranges::partition_point(candidates, has_same_table) - candidates.begin());
}

Chunk Sequence::schedule_chunk(StepBudget& budget) {
  const auto [row_count, output_count] =
      budget.allocate_chunk(get_pending_row_count(), scheduled_length_ - cached_length_);
  Chunk chunk{.tokens = {std::from_range, std::span(request_.prompt).subspan(cached_length_, row_count)},
              .first_position = cached_length_,
              .page_tables = pages_.get_tables(),
              .rope_table_id = get_rope_table_id(cached_length_)};
  cached_length_ += row_count;
  pages_.resize(cached_length_);

  RequestStats& stats = *request_.stats;
  if (!stats.first_scheduled_time) stats.first_scheduled_time = std::chrono::steady_clock::now();
  if (scheduled_length_ < prompt_length_) stats.cached_token_count = reused_length_;
  for (Index i = 0; i < output_count; ++i) add_output_row(chunk, scheduled_length_++);
  return chunk;
}

void Sequence::add_output_row(Chunk& chunk, Index position, std::span<const Token> draft_tokens) const {
  OutputRow& output = chunk.outputs.emplace_back();
  const Index completion_length = position + 1 - prompt_length_;
  if (completion_length < 0) output.target = request_.prompt[position + 1];
  chunk.flags.needs_logprobs = request_.needs_logprobs();
  chunk.flags.needs_logits = std::holds_alternative<LogitsTask>(request_.task);
  const auto* const task = std::get_if<GenerateTask>(&request_.task);
  if (task == nullptr) return;

  output.sampling_state = make_sampling_state(task->sampling, position + 1);
  chunk.flags.add_sampling(output.sampling_state);
  if (task->logprobs) output.top_logprob_count = task->logprobs->top_count;
  if (completion_length < 0) return;
  chunk.flags.needs_masks = task->fill_masks != nullptr;
  output.history = history_;
  for (const Token token : draft_tokens) output.history.add_token(token);
  if (completion_length < task->min_tokens) {
    for (const Token token : task->stop_tokens) output.history.suppress_token(token);
  }
  chunk.flags.needs_penalties |= output.history.changes_logits();
}

Index Sequence::get_max_draft_length(const Chunk& chunk, Index spare_row_count) const {
  const Index position = chunk.first_position;
  const bool decodes_last_token = position == get_token_count() - 1 && position == delivered_length_;
  if (!decodes_last_token || is_isolated_) return 0;
  const Index max_length = std::min(limits_.max_draft_length, spare_row_count);
  const Index end = find_chunk_end({position, std::min(max_length_, cached_length_ + max_length)});
  // A draft never causes a preemption.
  return (pages_.can_resize(end) ? end : round_up(cached_length_, kPageTokens)) - cached_length_;
}

DraftSequence* Sequence::begin_model_draft(const Chunk& chunk, Index spare_row_count, const DraftCosts& costs) {
  const DraftBudget budget{get_max_draft_length(chunk, spare_row_count), costs};
  if (!draft_sequence_ || budget.max_length == 0) return nullptr;
  return draft_sequence_->begin_model_draft(get_known_tokens(), history_, budget) ? draft_sequence_.get() : nullptr;
}

Index Sequence::append_draft(Chunk& chunk, StepBudget& budget, const DraftCosts& costs) {
  const Index max_length = get_max_draft_length(chunk, budget.get_remaining_decode_rows());
  if (max_length == 0) return 0;
  const Index position = chunk.first_position;
  draft_ = propose_draft({max_length, costs});
  const Index draft_length = std::ssize(draft_);
  has_drafted_ |= draft_length > 0;
  budget.allocate_chunk(draft_length, 0);
  pages_.resize(cached_length_ + draft_length);
  chunk.tokens.append_range(draft_);
  for (Index i = 1; i <= draft_length; ++i) add_output_row(chunk, position + i, std::span(draft_).first(i));
  return draft_length;
}

void Sequence::schedule_state(Chunk& chunk) {
  if (!limits_.cache_groups.find_state_group()) return;
  if (shares_pages()) pages_.reserve_snapshots({chunk.first_position, cached_length_}, get_token_count());
  chunk.state_table = pages_.make_state_table(chunk.get_positions(), cached_length_);
}

std::span<const Token> Sequence::get_known_tokens() const {
  return std::span(request_.prompt).first(std::max(prompt_length_, delivered_length_ + 1));
}

std::vector<Token> Sequence::propose_draft(const DraftBudget& budget) {
  if (draft_sequence_) return draft_sequence_->propose_draft(get_known_tokens(), budget);
  const auto* const task = std::get_if<GenerateTask>(&request_.task);
  if (task == nullptr || !task->drafter) return {};
  std::vector<Token> draft = task->drafter(get_known_tokens(), budget);
  draft.resize(std::min(std::ssize(draft), budget.max_length));
  return draft;
}

void Sequence::add_placeholder_token(Index output_row) {
  if (std::holds_alternative<GenerateTask>(request_.task) && scheduled_length_ == get_token_count()) {
    request_.prompt.push_back(static_cast<Token>(-1 - output_row));
  }
}

void Sequence::add_token_masks(Range output_rows, TokenMasks& masks) const {
  const auto* const task = std::get_if<GenerateTask>(&request_.task);
  if (task == nullptr || !task->fill_masks || is_finished() || scheduled_length_ < prompt_length_) return;
  // Any rows before these score the prompt.
  output_rows.begin = output_rows.end - 1 - std::ssize(draft_);
  const auto completion = std::span(request_.prompt).first(scheduled_length_).subspan(prompt_length_);
  task->fill_masks(completion, draft_, masks.add_masks(output_rows));
}

bool Sequence::deliver_results(const StepResults& results, Range output_rows) {
  const std::vector<Token> draft = std::exchange(draft_, {});
  // The sequence may have finished since the step was scheduled, or finish at any row.
  for (Index i = 0; i < output_rows.size() && !is_finished(); ++i) {
    if (i > 0 && !draft.empty()) {
      if (draft[i - 1] != request_.prompt.back()) break;
      commit_draft_row();
    }
    if (!has_finite_logits(results, output_rows.begin + i)) return false;
    const bool is_first_token_of_step = draft.empty() ? delivered_length_ + 1 >= prompt_length_ : i == 0;
    if (is_first_token_of_step) ++request_.stats->step_count;
    deliver_row(results, output_rows.begin + i);
  }
  if (!draft.empty()) pages_.resize(cached_length_);
  return true;
}

void Sequence::commit_draft_row() {
  ++cached_length_;
  ++scheduled_length_;
  ++request_.stats->accepted_token_count;
  add_placeholder_token(0);
}

void Sequence::deliver_row(const StepResults& results, Index row) {
  // The logits are finite without the reused pages, so those caused the NaN.
  if (is_isolated_) pages_.invalidate_reused_pages();
  is_finished_ = ++delivered_length_ == max_length_;
  if (const auto* logits_task = std::get_if<LogitsTask>(&request_.task)) {
    logits_task->on_row(results.logits[row]);
  } else if (const auto* logprobs_task = std::get_if<PromptLogprobsTask>(&request_.task)) {
    logprobs_task->on_logprob(results.logprobs[row].logprob);
  } else {
    const auto& generate = std::get<GenerateTask>(request_.task);
    if (generate.logprobs && request_.shares_prefill && delivered_length_ < prompt_length_) {
      prompt_logprobs_.push_back(results.logprobs[row]);
    }
    if (generate.logprobs) generate.logprobs->on_logprobs(results.logprobs[row]);
    if (delivered_length_ >= prompt_length_) deliver_token(generate, unpack_token(results.samples[row]));
  }
}

bool Sequence::has_finite_logits(const StepResults& results, Index row) const {
  if (std::holds_alternative<LogitsTask>(request_.task)) {
    return std::ranges::all_of(results.logits[row], [](float logit) { return std::isfinite(logit); });
  }
  return std::isfinite(request_.needs_logprobs() ? results.logprobs[row].logprob : unpack_score(results.samples[row]));
}

void Sequence::deliver_token(const GenerateTask& task, Token token) {
  request_.prompt[delivered_length_] = token;
  history_.add_token(token);
  FinishReason finish = is_finished_ ? FinishReason::length : FinishReason::none;
  if (std::ranges::contains(task.stop_tokens, token)) finish = FinishReason::stop_token;
  is_finished_ = finish != FinishReason::none;
  task.on_token(token, finish);
}

/// A NaN value also reaches earlier positions of its attention tile, as 0 * NaN. So a cached page of harmless tokens
/// may contain another request's NaN, and a committed row that of a draft. A sequence that reused pages or drafted is
/// recomputed without either before it fails.
bool Sequence::recover_from_nan() {
  const bool was_isolated = std::exchange(is_isolated_, true);
  release_pages();
  pages_.invalidate_inserted_pages();
  if (was_isolated || (!pages_.has_reused_pages() && !has_drafted_ && !has_forked_)) {
    fail_request();
    return false;
  }
  scheduled_length_ = delivered_length_;
  request_.prompt.resize(get_known_tokens().size());
  return true;
}

void Sequence::fail_request() {
  is_finished_ = true;
  const std::string message = fmt::format(
      "logits contain NaN or infinity at position {}; use --dtype bf16 or f32 for f16 overflow, remove --exact for "
      "fixed-point overflow, or check the weights",
      delivered_length_);
  require(request_.on_error != nullptr, "{}", message);
  request_.on_error(message);
}

}  // namespace rankwise
