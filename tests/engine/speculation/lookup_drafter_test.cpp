#include "engine/speculation/lookup_drafter.hpp"

#include <catch2/catch_test_macros.hpp>
#include <numeric>

#include "engine/speculation/draft_cost_model.hpp"
#include "support/host_matrix.hpp"

namespace rankwise::testing {
namespace {

using Tokens = std::vector<Token>;

TEST_CASE("a lookup draft continues the longest suffix match, and the most recent of equal ones") {
  CHECK(LookupDrafter{}(Tokens{1, 2, 3, 4, 5, 9, 3, 6, 2, 3}, {3}) == Tokens{4, 5, 9});
  CHECK(LookupDrafter{}(Tokens{1, 2, 9, 1, 3, 8, 1}, {2}) == Tokens{3, 8});
  CHECK(LookupDrafter{}(Tokens{7, 1, 2, 1, 2}, {5}) == Tokens{1, 2, 1, 2, 1});
  CHECK(LookupDrafter{}(Tokens{1, 2, 3}, {5}).empty());
  CHECK(LookupDrafter{}(Tokens{1}, {5}).empty());
}

TEST_CASE("an incremental lookup draft follows a longest match") {
  Random random(1);
  LookupDrafter drafter;
  Tokens tokens{0, 1, 2};
  while (tokens.size() < 100) {
    for (Index count = 1 + sample_uniform_index(random, 3); count > 0; --count) {
      tokens.push_back(static_cast<Token>(sample_uniform_index(random, 3)));
    }
    const std::span earlier = std::span<const Token>(tokens).first(tokens.size() - 1);
    Tokens suffix = tokens;
    while (!std::ranges::contains_subrange(earlier, suffix)) suffix.erase(suffix.begin());
    suffix.push_back(drafter(tokens, {1}).at(0));
    REQUIRE(std::ranges::contains_subrange(tokens, suffix));
  }
}

TEST_CASE("the draft length falls to zero with acceptance, and recovers without drafting") {
  const DraftBudget budget{kMaxDraftLength, DraftCostModel(0.15).get_costs(1, 1)};
  LookupDrafter drafter;
  Tokens tokens{0, 1, 0};
  drafter(tokens, budget);
  const auto append_pairs = [&](bool repeats) {  // Token 0 is followed by a new token, or by that of the last pair.
    for (int i = 0; i < 30; ++i) {
      const Token next = repeats ? tokens[tokens.size() - 2] : static_cast<Token>(tokens.size());
      tokens.insert(tokens.end(), {next, 0});
    }
    return std::ssize(drafter(tokens, budget));
  };
  CHECK(append_pairs(false) == 0);
  CHECK(append_pairs(true) == kMaxDraftLength);
}

TEST_CASE("the draft length falls to zero as the batch grows") {
  Tokens tokens(20);
  std::ranges::iota(tokens, 0);
  tokens.append_range(Tokens{0, 1, 2, 3, 4, 5, 6, 7});
  const auto get_draft_length = [&](Index row_count) {
    return LookupDrafter{}(tokens, {kMaxDraftLength, DraftCostModel(0.1).get_costs(row_count, row_count)}).size();
  };
  CHECK(get_draft_length(1) > get_draft_length(8));
  CHECK(get_draft_length(8) > 0);
  CHECK(get_draft_length(64) == 0);
}

}  // namespace
}  // namespace rankwise::testing
