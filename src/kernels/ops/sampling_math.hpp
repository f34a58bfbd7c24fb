#pragma once

// The arithmetic of sampling, shared by every backend. Nothing here depends on how the vocabulary is split:
// noise is a function of the token's id, and ranks combine only integers, by sum or by maximum.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <span>

#include "core/range.hpp"

namespace rankwise {

/// A score and a token id packed into one integer, so that a max-reduction computes an argmax. Ties go to the lower id.
/// A NaN score exceeds all others, so that it propagates; zero is less than every packed value.
using PackedArgmax = std::uint64_t;

constexpr PackedArgmax pack_argmax(float score, Token token) {
  const auto bits = std::bit_cast<std::uint32_t>(score + 0.0F);  // The sum turns -0 into +0.
  const bool is_nan = (bits & 0x7FFFFFFFU) > 0x7F800000U;
  const std::uint32_t ordered = (bits >> 31) != 0 ? ~bits : bits | 0x80000000U;
  return PackedArgmax{is_nan ? ~0U : ordered} << 32 | ~static_cast<std::uint32_t>(token);
}

constexpr Token unpack_token(PackedArgmax packed) { return static_cast<Token>(~static_cast<std::uint32_t>(packed)); }

constexpr float unpack_score(PackedArgmax packed) {
  const auto ordered = static_cast<std::uint32_t>(packed >> 32);
  return std::bit_cast<float>((ordered >> 31) != 0 ? ordered & 0x7FFFFFFFU : ~ordered);
}

/// Like `pack_argmax`, but maps infinities to NaN, so that the argmax of a row detects every non-finite logit.
constexpr PackedArgmax pack_logit(float logit, Token token) {
  const bool is_finite = (std::bit_cast<std::uint32_t>(logit) & 0x7F800000U) != 0x7F800000U;
  return pack_argmax(is_finite ? logit : std::numeric_limits<float>::quiet_NaN(), token);
}

/// The maximum number of top logprobs per row.
inline constexpr int kMaxTopLogprobs = 20;

/// Inserts `candidate` into `top_k`, which is sorted in descending order, if it exceeds the last element.
inline void insert_top_k(std::span<PackedArgmax> top_k, PackedArgmax candidate) {
  if (top_k.empty() || candidate <= top_k.back()) return;
  top_k.back() = candidate;
  std::ranges::sort(top_k, std::greater{});
}

/// The fixed-point representation of exp(0). A 64-bit sum holds 2^24 such terms.
inline constexpr float kFixedPointExpScale = 0x1p40F;

/// A token's logit gap is (max_logit - logit) / temperature, in fixed point over [0, 32). Top-k and top-p are limits on
/// the gap, found with a coarse and then a fine histogram. Tokens with equal gaps are kept or dropped together.
inline constexpr int kBinCount = 2048;
inline constexpr std::uint32_t kMaxLogitGap = kBinCount * kBinCount - 1;
inline constexpr float kLogitGapScale = kBinCount * kBinCount / 32.0F;

enum class SamplingFilter : std::uint8_t { top_k, top_p };
enum class HistogramLevel : std::uint8_t { coarse, fine };

/// One row's sampling parameters, and the state of its top-k and top-p threshold search.
struct SamplingState {
  std::uint64_t stream = 0;       ///< Selects the noise: a function of the seed and the position.
  float inverse_temperature = 0;  ///< Zero is greedy.
  std::int32_t top_k = 0;         ///< Zero is off.
  float top_p = 1;                ///< One is off.
  /// Tokens with a larger gap count towards the other filters, but are never sampled.
  std::uint32_t min_p_gap = kMaxLogitGap;

  // Updated by `set_threshold_bin`.
  std::uint32_t gap_limit = kMaxLogitGap;
  std::int32_t coarse_bin = -1;
  std::uint64_t remaining_weight = 0;  ///< The weight that `coarse_bin` must supply.

  constexpr bool uses_filter(SamplingFilter filter) const {
    return inverse_temperature > 0 && (filter == SamplingFilter::top_k ? top_k > 0 : top_p < 1);
  }

  constexpr std::uint32_t get_logit_gap(float logit, float max_logit) const {
    const float scaled = (max_logit - logit) * inverse_temperature * kLogitGapScale;
    return scaled < static_cast<float>(kMaxLogitGap) ? static_cast<std::uint32_t>(scaled) : kMaxLogitGap;
  }

  constexpr bool passes_filters(float logit, float max_logit) const {
    return get_logit_gap(logit, max_logit) <= std::min(gap_limit, min_p_gap);
  }

  constexpr Range get_counted_gaps(HistogramLevel level) const {
    const Range all{0, Index{gap_limit} + 1};
    return level == HistogramLevel::coarse ? all
                                           : all.intersect(Range{0, kBinCount}.shift_by(Index{coarse_bin} * kBinCount));
  }
  static constexpr int get_bin_index(std::uint32_t gap, HistogramLevel level) {
    return static_cast<int>(level == HistogramLevel::coarse ? gap / kBinCount : gap % kBinCount);
  }
  /// Returns the histogram bin of `gap`, or -1 if it is not counted at `level`.
  constexpr int find_bin(std::uint32_t gap, HistogramLevel level) const {
    return get_counted_gaps(level).contains(gap) ? get_bin_index(gap, level) : -1;
  }

  /// Returns the weight that the kept bins must reach, out of a histogram's `total`.
  constexpr std::uint64_t get_target_weight(SamplingFilter filter, HistogramLevel level, std::uint64_t total) const {
    std::uint64_t weight = remaining_weight;
    if (level == HistogramLevel::coarse) {
      weight = filter == SamplingFilter::top_k ? top_k : static_cast<std::uint64_t>(top_p * static_cast<double>(total));
    }
    return std::max<std::uint64_t>(1, std::min(weight, total));
  }

  /// Records that the target weight is reached in `bin`, which supplies `weight` of it.
  constexpr void set_threshold_bin(int bin, std::uint64_t weight, HistogramLevel level) {
    if (level == HistogramLevel::fine) {
      gap_limit = coarse_bin * kBinCount + bin;
    } else {
      coarse_bin = bin;
      remaining_weight = weight;
    }
  }
};

/// A token whose logit a sequence biases or penalizes.
struct TokenRecord {
  static constexpr std::int32_t kUnseen = -1;

  Token token = 0;
  float bias = 0;
  std::int32_t count = kUnseen;  ///< Occurrences in the completion; zero if the token is only in the prompt.

  constexpr TokenRecord increment_count() const { return {token, bias, std::max(count, 0) + 1}; }
};

/// One row's penalties, and the location of its token records.
struct Penalty {
  float repetition = 1;  ///< Divides a positive logit, and multiplies a negative one.
  float presence = 0;
  float frequency = 0;
  std::int32_t first_word = 0;  ///< The offset of the records in a table of words. Their tokens are distinct.
  std::int32_t record_count = 0;
  Token last_token = 0;  ///< If negative, a placeholder (see `EmbedOp`) that the records do not count yet.

  /// Returns the biased and penalized `logit`. The result saturates, so it is finite if and only if `logit` is.
  constexpr float apply(float logit, const TokenRecord& record) const {
    constexpr float kMax = std::numeric_limits<float>::max();
    if (logit < -kMax || logit > kMax) return logit;
    float result = logit + record.bias;
    if (record.count != TokenRecord::kUnseen) result = result < 0 ? result * repetition : result / repetition;
    if (record.count > 0) result = result - presence - frequency * static_cast<float>(record.count);
    if (result < -kMax) return -kMax;
    return result > kMax ? kMax : result;
  }
};

#ifdef __CUDACC__
#define RANKWISE_PORTABLE __host__ __device__ inline
#else
#define RANKWISE_PORTABLE inline
#endif

/// Returns a token's contribution to its bin: one for top-k; for top-p, its unnormalized fixed-point probability.
RANKWISE_PORTABLE std::uint64_t get_histogram_weight(SamplingFilter filter, std::uint32_t gap) {
  if (filter == SamplingFilter::top_k) return 1;
  return static_cast<std::uint64_t>(std::exp(static_cast<float>(gap) / -kLogitGapScale) * kFixedPointExpScale);
}

/// SplitMix64's output for state `key` after `counter` steps.
constexpr std::uint64_t generate_random_bits(std::uint64_t key, std::uint64_t counter) {
  std::uint64_t bits = key + (counter + 1) * 0x9E3779B97F4A7C15ULL;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL;
  return bits ^ (bits >> 31);
}

/// Returns the token's packed Gumbel-perturbed score. The maximum over a row is a sample of the filtered softmax.
RANKWISE_PORTABLE PackedArgmax pack_gumbel_score(const SamplingState& state, float logit, float max_logit,
                                                 Token token) {
  if (state.inverse_temperature == 0 || !std::isfinite(max_logit)) return pack_logit(logit, token);
  if (!state.passes_filters(logit, max_logit)) return 0;
  // The maximum comes from a uniform near zero, where floats are dense.
  const float uniform = (static_cast<float>(generate_random_bits(state.stream, token) >> 24) + 0.5F) * 0x1.FFFFFCp-41F;
  return pack_argmax((logit - max_logit) * state.inverse_temperature - std::log(-std::log1p(-uniform)), token);
}

}  // namespace rankwise
