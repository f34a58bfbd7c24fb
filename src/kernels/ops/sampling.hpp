#pragma once

// Operations on logits: penalties, masks, sampling and logprobs. See operations.hpp for the common contract.

#include <array>
#include <cstdint>
#include <limits>

#include "core/matrix.hpp"
#include "kernels/ops/sampling_math.hpp"

namespace rankwise {

/// One rank's columns of the logits, which may be empty.
struct LogitSlice {
  Matrix values;  ///< f32
  Token first_token = 0;

  /// Returns null if `token` is outside this rank's columns.
  constexpr float* find_logit(Index row, Token token) const {
    const Index column = Index{token} - first_token;
    return Range{0, values.column_count}.contains(column) ? values.get_row<float>(row) + column : nullptr;
  }
};

/// Applies each row's penalty to its logits, in place.
struct PenalizeOp {
  LogitSlice logits;
  const Penalty* penalties = nullptr;
  const std::int32_t* table = nullptr;
  const PackedArgmax* previous_samples = nullptr;

  constexpr const TokenRecord& get_record(Index row, int index) const {
    return static_cast<const TokenRecord*>(static_cast<const void*>(table + penalties[row].first_word))[index];
  }
  /// Returns the token that the row's records do not count yet, or -1.
  constexpr Token get_uncounted_token(Index row) const {
    const Token last_token = penalties[row].last_token;
    return last_token < 0 ? unpack_token(previous_samples[-1 - last_token]) : -1;
  }
  /// Penalizes the logit of `record.token` if this rank holds it. Call it once for each record, and then for the
  /// uncounted token if that has no record. Returns true if `record` is the uncounted token's.
  constexpr bool apply(Index row, const TokenRecord& record) const {
    const bool is_uncounted = record.token == get_uncounted_token(row);
    if (float* const logit = logits.find_logit(row, record.token)) {
      *logit = penalties[row].apply(*logit, is_uncounted ? record.increment_count() : record);
    }
    return is_uncounted;
  }
};

/// A token mask has one bit for each token, which is set if the token is allowed.
inline constexpr int kMaskWordBits = 32;
constexpr Index get_mask_word_count(Index vocabulary_size) { return ceil_div(vocabulary_size, Index{kMaskWordBits}); }

/// Gives each token that its row's mask does not allow the lowest finite logit.
struct MaskLogitsOp {
  static constexpr float kMaskedLogit = std::numeric_limits<float>::lowest();

  LogitSlice logits;
  /// Starts with the offset of each row's mask in this table, or zero for none. A mask covers the whole vocabulary.
  const std::uint32_t* table = nullptr;

  constexpr const std::uint32_t* find_mask(Index row) const { return table[row] != 0 ? table + table[row] : nullptr; }
};

/// samples[r] = the row's maximum `pack_logit`, or with `states`, its maximum `pack_gumbel_score`; zero if there are
/// no columns.
struct SampleOp {
  LogitSlice logits;
  const SamplingState* states = nullptr;  ///< Optional.
  const PackedArgmax* argmax = nullptr;   ///< With `states`: the maximum `pack_logit` over the whole vocabulary.
  PackedArgmax* samples = nullptr;
};

/// For each row whose state uses `filter`, adds every token's `get_histogram_weight` to its `SamplingState::find_bin`.
struct HistogramOp {
  LogitSlice logits;
  const SamplingState* states = nullptr;
  const PackedArgmax* argmax = nullptr;
  SamplingFilter filter = SamplingFilter::top_k;
  HistogramLevel level = HistogramLevel::coarse;
  std::uint64_t* histograms = nullptr;  ///< [rows, kBinCount]
};

/// For each row whose state uses `filter`, finds the first bin at which the running sum reaches
/// `SamplingState::get_target_weight`, if any, calls `SamplingState::set_threshold_bin`, and zeroes the histogram.
struct SelectThresholdOp {
  Index row_count = 0;
  SamplingState* states = nullptr;
  SamplingFilter filter = SamplingFilter::top_k;
  HistogramLevel level = HistogramLevel::coarse;
  std::uint64_t* histograms = nullptr;
};

/// One rank's part of a row's log-softmax. Parts combine by integer sum and by maximum, so the result does not depend
/// on how the vocabulary is split among ranks, threads or thread blocks.
struct PartialLogprobs {
  float target_logit = 0;  ///< -infinity if the rank does not hold the target.
  float max_logit = 0;     ///< Over the whole vocabulary; NaN if any logit is not finite.
  /// Σ round(exp(logit - max_logit) * kFixedPointExpScale), or zero if `max_logit` is NaN.
  std::uint64_t exp_sum = 0;
  std::array<PackedArgmax, kMaxTopLogprobs> top_logits{};  ///< The largest `pack_logit`s, descending, then zeros.
};

struct LogprobsOp {
  LogitSlice logits;
  const Token* targets = nullptr;            ///< A negative target selects the row's entry in `samples`.
  const std::int32_t* top_counts = nullptr;  ///< For each row, the number of `top_logits` to find.
  const PackedArgmax* argmax = nullptr;      ///< The maximum `pack_logit` over the whole vocabulary.
  const PackedArgmax* samples = nullptr;
  PartialLogprobs* output = nullptr;

  constexpr float get_target_logit(Index row) const {
    const float* const logit = logits.find_logit(row, targets[row] < 0 ? unpack_token(samples[row]) : targets[row]);
    return logit != nullptr ? *logit : -std::numeric_limits<float>::infinity();
  }
};

}  // namespace rankwise
