#pragma once

// Checks that different values of tp_size compute the same logits.

#include <filesystem>

#include "perf/sweep/quoting.hpp"

namespace rankwise::perf {

/// Returns arguments for `rankwise logits`: a few fixed tokens, half run as prefill and half as decode.
CommandLine make_logit_probe_arguments(Index vocabulary_size, Index context);

/// Returns the maximum absolute difference between two logits files. Throws if a logit is not finite.
double compute_max_logit_difference(const std::filesystem::path& first, const std::filesystem::path& second);

}  // namespace rankwise::perf
