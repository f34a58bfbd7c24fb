#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "core/range.hpp"

namespace rankwise {

/// The source of an engine's draft tokens.
enum class Speculation : std::uint8_t { off, lookup, model };

/// Any `source` but the two keywords names a draft model.
inline Speculation parse_speculation(std::string_view source) {
  if (source == "off") return Speculation::off;
  return source == "lookup" ? Speculation::lookup : Speculation::model;
}

/// The maximum number of draft tokens that a step verifies for one sequence.
inline constexpr Index kMaxDraftLength = 15;

/// The time that drafting adds for one sequence, relative to a step's time per sequence without drafts.
struct DraftCosts {
  std::array<double, kMaxDraftLength> tokens{};  ///< To verify each successive draft token.
  double draft_step = 0;                         ///< For a decode of the draft model.
  double draft_prefill_row = 0;                  ///< For each further token that the draft model computes in that step.
};

struct DraftBudget {
  Index max_length = 0;
  DraftCosts costs;
};

/// Predicts the tokens that follow a sequence's `tokens`, which extend those of the previous call. The model's own
/// samples decide what is accepted, so a drafter affects only speed.
using Drafter = std::function<std::vector<Token>(std::span<const Token> tokens, DraftBudget budget)>;

struct DraftPlan {
  Index length = 0;
  double speedup = 1;  ///< The expected number of tokens per unit of time.
};

/// Returns the draft length, possibly zero, with the highest speedup. `get_acceptance_rate(i)` is the probability that
/// token i is accepted if all earlier ones are. `fixed_cost` is spent at any length.
DraftPlan plan_draft(const DraftBudget& budget, const auto& get_acceptance_rate, double fixed_cost = 0) {
  double probability = 1;
  double expected_token_count = 1;
  double step_time = 1 + fixed_cost;
  DraftPlan best{0, 1 / step_time};
  for (Index i = 0; i < budget.max_length; ++i) {
    probability *= get_acceptance_rate(i);
    expected_token_count += probability;
    step_time += budget.costs.tokens.at(i);
    if (expected_token_count / step_time >= best.speedup) best = {i + 1, expected_token_count / step_time};
  }
  return best;
}

}  // namespace rankwise
