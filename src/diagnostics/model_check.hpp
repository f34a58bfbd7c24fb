#pragma once

#include <optional>
#include <vector>

#include "parallel/rank.hpp"

namespace rankwise {

struct ModelCheck {
  DType dtype = DType::f32;
  double max_error = 0;  ///< The largest relative L2 error of a position's logits; infinite if one is NaN.
  double tolerance = 0;

  bool has_passed() const { return max_error <= tolerance; }
};

/// Runs prefill and decode of a built-in model with random weights on all ranks, in `dtype` or else in f32 and bf16.
/// Compares the logits with those of one CPU thread in f32. Collective; returns the same checks on all ranks.
std::vector<ModelCheck> check_model(const World& world, const RankOptions& options, std::optional<DType> dtype);

}  // namespace rankwise
