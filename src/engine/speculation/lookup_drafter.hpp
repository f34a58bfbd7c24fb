#pragma once

#include <array>

#include "engine/speculation/drafter.hpp"

namespace rankwise {

/// A `Drafter` that finds the longest earlier occurrence of a sequence's suffix, and proposes what followed it.
///
/// It scores its prediction of every new token, whether or not it was drafted, to estimate the acceptance rate of each
/// match length. A draft has the length, possibly zero, that maximizes the expected number of tokens per unit of time.
class LookupDrafter {
 public:
  std::vector<Token> operator()(std::span<const Token> tokens, const DraftBudget& budget);
  /// Returns the length and the speedup of that draft.
  DraftPlan plan_lookup(std::span<const Token> tokens, const DraftBudget& budget);

 private:
  /// The `length` tokens before index `end` equal the sequence's suffix.
  struct Match {
    Index end = 0;
    Index length = 0;
  };

  /// Returns the most recent of the longest matches.
  static Match find_longest_match(std::span<const Token> tokens);
  /// Updates the match and the acceptance rates with the tokens from `observed_count_` on.
  void observe_tokens(std::span<const Token> tokens);
  double& get_acceptance_rate(Index match_length);

  Match match_;
  Index observed_count_ = 0;
  /// For match lengths 1, 2-3, 4-7, 8-15, and 16 or more.
  std::array<double, 5> acceptance_rates_{0.15, 0.4, 0.65, 0.8, 0.9};
};

}  // namespace rankwise
