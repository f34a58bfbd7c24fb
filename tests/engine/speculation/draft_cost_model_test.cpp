#include "engine/speculation/draft_cost_model.hpp"

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_floating_point.hpp>
#include <numeric>

#include "support/host_matrix.hpp"

namespace rankwise::testing {
namespace {

using Catch::Matchers::WithinRel;

StepTime make_step_time(int row_count, double seconds) {
  return {{.row_count = row_count, .sequence_count = 1, .output_count = row_count}, seconds};
}

/// Returns the predicted time of a step with `draft_length` draft tokens, relative to one without.
double predict_step_time(const DraftCostModel& model, int draft_length) {
  const DraftCosts costs = model.get_costs(1, 1);
  return std::accumulate(costs.tokens.begin(), costs.tokens.begin() + draft_length, 1.0);
}

TEST_CASE("draft costs converge to a device's roofline, despite drift and outliers") {
  const double ridge_row_count = GENERATE(1, 4, 64);
  const auto get_relative_time = [&](int row_count) { return std::max(1.0, row_count / ridge_row_count); };
  DraftCostModel model(0.12);
  Random random(1);
  for (int step = 0; step < 400; ++step) {
    const int row_count = 1 + static_cast<int>(sample_uniform_index(random, 16));
    const double unit_seconds = 0.01 * (1 + step / 200.0);
    const double outlier_factor = step % 50 == 0 ? 20 : 1;
    model.record_step(make_step_time(row_count, unit_seconds * get_relative_time(row_count) * outlier_factor));
    model.record_draft_step(make_step_time(1, 0.3 * unit_seconds));
  }
  for (const int row_count : {2, 4, 8, 16}) {
    CAPTURE(ridge_row_count, row_count);
    CHECK_THAT(predict_step_time(model, row_count - 1), WithinRel(get_relative_time(row_count), 0.2));
  }
  CHECK_THAT(model.get_costs(1, 1).draft_step, WithinRel(0.3, 0.2));
}

TEST_CASE("a draft cost that is no longer measured returns to its initial value") {
  DraftCostModel model(0.12);
  const double initial_cost = model.get_costs(1, 1).draft_step;
  for (int step = 0; step < 200; ++step) {
    model.record_step(make_step_time(1, 1));
    model.record_draft_step(make_step_time(1, 2));
  }
  CHECK(model.get_costs(1, 1).draft_step > 1);
  for (int step = 0; step < 2000; ++step) model.record_step(make_step_time(1, 1));
  CHECK_THAT(model.get_costs(1, 1).draft_step, WithinRel(initial_cost, 0.1));
}

TEST_CASE("a draft step costs a sequence more if fewer sequences share it") {
  const DraftCostModel model(0.12);
  CHECK(model.get_costs(8, 1).draft_step > 3 * model.get_costs(8, 8).draft_step);
}

}  // namespace
}  // namespace rankwise::testing
