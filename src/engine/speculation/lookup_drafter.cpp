#include "engine/speculation/lookup_drafter.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

namespace rankwise {
namespace {

/// A search stops at a match of this length, so that it takes linear time on repetitive text.
constexpr Index kMaxSearchLength = 32;
/// The weight of one observation in the moving average of an acceptance rate.
constexpr double kObservationWeight = 0.1;

}  // namespace

std::vector<Token> LookupDrafter::operator()(std::span<const Token> tokens, const DraftBudget& budget) {
  std::vector<Token> draft(plan_lookup(tokens, budget).length);
  // A match that overlaps the suffix is periodic.
  for (Index i = 0; Token& token : draft) token = tokens[match_.end + i++ % (std::ssize(tokens) - match_.end)];
  return draft;
}

DraftPlan LookupDrafter::plan_lookup(std::span<const Token> tokens, const DraftBudget& budget) {
  observe_tokens(tokens);
  if (match_.length == 0) return {};
  return plan_draft(budget, [&](Index i) { return get_acceptance_rate(match_.length + i); });
}

LookupDrafter::Match LookupDrafter::find_longest_match(std::span<const Token> tokens) {
  const Index size = std::ssize(tokens);
  Match longest;
  for (Index end = size - 1; end > longest.length && longest.length < kMaxSearchLength; --end) {
    const Index max_length = std::min(end, kMaxSearchLength);
    Index length = 0;
    while (length < max_length && tokens[end - 1 - length] == tokens[size - 1 - length]) ++length;
    if (length > longest.length) longest = {end, length};
  }
  return longest;
}

void LookupDrafter::observe_tokens(std::span<const Token> tokens) {
  // The prompt says little about how the model continues a match, so only later tokens are scored.
  if (observed_count_ == 0) {
    observed_count_ = std::ssize(tokens);
    match_ = find_longest_match(tokens);
  }
  for (; observed_count_ < std::ssize(tokens); ++observed_count_) {
    const bool is_correct = match_.length > 0 && tokens[match_.end] == tokens[observed_count_];
    if (match_.length > 0) {
      double& rate = get_acceptance_rate(match_.length);
      rate = std::lerp(rate, is_correct ? 1.0 : 0.0, kObservationWeight);
    }
    // The longest match grows by at most one token, so a correct prediction needs no search.
    match_ =
        is_correct ? Match{match_.end + 1, match_.length + 1} : find_longest_match(tokens.first(observed_count_ + 1));
  }
}

double& LookupDrafter::get_acceptance_rate(Index match_length) {
  const auto bucket_count = static_cast<std::size_t>(std::bit_width(static_cast<std::size_t>(match_length)));
  return acceptance_rates_.at(std::min(bucket_count, acceptance_rates_.size()) - 1);
}

}  // namespace rankwise
