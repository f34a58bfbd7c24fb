#pragma once

// Combines the ranks' slices of a step's results. All ranks call these together; only the root gets a result.

#include <vector>

#include "engine/step.hpp"
#include "parallel/rank.hpp"

namespace rankwise {

/// Returns each row's logprobs with `top_counts[row]` top logprobs. `local_parts` is this rank's `LogprobsOp` output.
std::vector<Logprobs> gather_logprobs(const World& world, const std::vector<PartialLogprobs>& local_parts,
                                      std::span<const std::int32_t> top_counts);

/// Waits for the device, and returns full rows of logits.
std::vector<std::vector<float>> gather_logits(const World& world, Backend& backend, const Matrix& logits);

}  // namespace rankwise
