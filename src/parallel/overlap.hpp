#pragma once

// Decides when a large all-reduce runs in two halves, each concurrently with a GEMM of the other half's rows.

#include <algorithm>
#include <cstdint>

#include "core/range.hpp"

namespace rankwise {

enum class OverlapMode : std::uint8_t { automatic, on, off };

/// A row-parallel GEMM and its all-reduce, in values that are equal on every rank.
struct OverlapCandidate {
  Index row_count = 0;
  double message_bytes = 0;
  double gemm_flops = 0;  ///< The mean over the ranks.
};

/// The rates of the slowest link and of the fastest GPU.
struct OverlapModel {
  /// No step that a CUDA graph captures has this many rows.
  static constexpr Index kMinRowCount = 257;

  OverlapMode mode = OverlapMode::off;
  double message_bytes_per_second = 0;
  double flops_per_second = 0;
  double reserved_sm_fraction = 0;  ///< The part of a GPU that a GEMM leaves to a concurrent all-reduce.

  /// Returns the predicted time that overlap saves, which may be negative. The first half's all-reduce overlaps the
  /// second half's GEMM, and the second's overlaps the first half of the next GEMM, which is assumed to be as long.
  constexpr double predict_saved_seconds(const OverlapCandidate& candidate) const {
    constexpr double kLatencySeconds = 30e-6;
    constexpr double kSmallerGemmLoss = 0.1;
    const double half_gemm = candidate.gemm_flops / flops_per_second / 2;
    const double half_all_reduce = candidate.message_bytes / message_bytes_per_second / 2;
    const double concurrent = std::max(half_gemm / (1 - reserved_sm_fraction), half_all_reduce);
    return 2 * (half_gemm + half_all_reduce - concurrent) - kLatencySeconds - 4 * kSmallerGemmLoss * half_gemm;
  }

  constexpr bool should_overlap(const OverlapCandidate& candidate) const {
    if (mode == OverlapMode::off || candidate.row_count < kMinRowCount) return false;
    return mode == OverlapMode::on || predict_saved_seconds(candidate) > 0;
  }
};

}  // namespace rankwise
