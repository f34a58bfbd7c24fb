#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/range.hpp"

namespace rankwise {

enum class Phase : std::uint8_t { decode, prefill };

/// A benchmark workload, written decode:BATCH:CONTEXT, verify:BATCH:CONTEXT:TOKENS or prefill:BATCH:TOKENS. If the
/// length is a range MIN-MAX, the batch's sequence lengths are evenly spaced over it.
struct BenchCase {
  explicit BenchCase(std::string text);

  /// Returns how many tokens of a sequence of `length` are cached before the case runs.
  Index get_cached_length(Index length) const { return phase == Phase::decode ? length - 1 - draft_length : 0; }
  /// Returns the number of tokens that the forward pass computes.
  Index get_token_count() const;
  double get_tokens_per_second(double ms) const { return static_cast<double>(get_token_count()) / ms * 1e3; }

  std::string name;
  Phase phase = Phase::decode;
  Index draft_length = 0;      ///< A verify case is a decode with this many draft tokens for each sequence.
  std::vector<Index> lengths;  ///< Sequence lengths including the new tokens, in ascending order.
};

}  // namespace rankwise
