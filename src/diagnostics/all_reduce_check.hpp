#pragma once

#include <string>
#include <vector>

#include "parallel/rank.hpp"

namespace rankwise {

struct AllReduceCheck {
  std::string implementation;  ///< "mpi", "nccl" or "direct".
  Index message_bytes = 0;
  Seconds latency{};
  std::vector<int> wrong_ranks;  ///< The ranks that received a wrong floating-point or integer sum.
};

/// Verifies and times each all-reduce implementation of `rank` at several message sizes. Collective. It returns the
/// same checks on all ranks, and none for a single rank. An all-reduce that hangs aborts the job after the world's
/// timeout.
std::vector<AllReduceCheck> check_all_reduces(const World& world, const Rank& rank);

}  // namespace rankwise
