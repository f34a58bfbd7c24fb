// The members of `Sequence` by which requests with `shares_prefill` compute a common prefix once. The source ends a
// chunk at the fork position, so that its pages, windows and recurrent states are those of exactly that prefix. In the
// next step the fork references its full pages, and copies the others.

#include <algorithm>
#include <ranges>

#include "engine/sequence.hpp"

namespace rankwise {
namespace {

/// Returns null unless `request` reports the logprobs of its prompt.
const LogprobsOptions* find_prompt_logprobs_options(const Request& request) {
  const auto* const task = std::get_if<GenerateTask>(&request.task);
  return task != nullptr && task->logprobs && task->logprobs->includes_prompt ? &*task->logprobs : nullptr;
}

}  // namespace

void Sequence::select_fork_source(std::span<const std::shared_ptr<Sequence>> candidates) {
  fork_source_.reset();
  fork_length_ = cached_length_;
  for (const std::shared_ptr<Sequence>& candidate : candidates) {
    if (!can_fork() || fork_length_ >= prompt_length_ - 1) break;
    const Index length = get_fork_length(*candidate);
    if (length <= fork_length_) continue;
    fork_source_ = candidate;
    fork_length_ = length;
  }
  if (fork_source_) fork_source_->fork_positions_.insert(fork_length_);
}

Index Sequence::get_fork_length(const Sequence& source) const {
  const Index source_length = source.fork_source_ ? source.fork_length_ : source.cached_length_;
  if (!source.can_fork() || source_length >= prompt_length_ || source.get_rope_table_id(0) != get_rope_table_id(0) ||
      source.request_.cache_namespace != request_.cache_namespace) {
    return 0;
  }
  // The row of the last common token is not shared: its logits sample or score a token that may differ.
  const auto prompt = std::span(request_.prompt).first(prompt_length_);
  const auto source_prompt = std::span(source.request_.prompt).first(source.prompt_length_);
  Index length = std::ranges::mismatch(prompt, source_prompt).in1 - prompt.begin() - 1;

  const LogprobsOptions* const options = find_prompt_logprobs_options(request_);
  const LogprobsOptions* const source_options = find_prompt_logprobs_options(source.request_);
  const bool shares_logprobs = options != nullptr && source_options != nullptr &&
                               options->top_count == source_options->top_count &&
                               scheduled_length_ == delivered_length_;
  if (!shares_logprobs) length = std::min(length, scheduled_length_);

  // A page cannot be copied to another rank, which may own the new page unless classes follow positions.
  const KvCacheGroups& groups = limits_.cache_groups;
  if (groups.is_split && groups.class_run_length == 0) {
    length = groups.has_recurrent_state() ? 0 : length / kPageTokens * kPageTokens;
  }
  return source_length <= length ? length : 0;
}

bool Sequence::is_fork_blocked_by_results() const {
  return fork_source_ && fork_source_->cached_length_ == fork_length_ && scheduled_length_ < fork_length_ &&
         fork_source_->delivered_length_ < fork_length_;
}

Index Sequence::try_fork(std::vector<PageCopy>& copies) {
  if (!fork_source_) return 0;
  const Sequence& source = *fork_source_;
  if (!source.can_fork() || source.cached_length_ > fork_length_ || cached_length_ >= fork_length_) {
    fork_source_.reset();
    return 0;
  }
  if (source.cached_length_ < fork_length_ || is_fork_blocked_by_results()) return 0;

  const Index skipped_token_count = fork_length_ - cached_length_;
  pages_.fork_from(source.pages_, fork_length_, copies);
  cached_length_ = reused_length_ = fork_length_;
  has_forked_ = true;
  for (; scheduled_length_ < fork_length_; ++scheduled_length_) {
    deliver_row({.logprobs = {source.prompt_logprobs_[scheduled_length_]}}, 0);
  }
  fork_source_.reset();
  return skipped_token_count;
}

}  // namespace rankwise
