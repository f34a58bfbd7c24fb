#pragma once

// The position-dependent part of attention scores, shared by all kernels of all backends.

#include <algorithm>
#include <bit>
#include <cstdint>

#include "kernels/ops/kv_cache.hpp"

namespace rankwise {

/// Returns the ALiBi term of an unscaled score. It has the bf16 roundings with which Falcon was trained.
constexpr float compute_alibi_bias(float slope, int key_position) {
  const auto to_bf16 = [](float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    return std::bit_cast<float>((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000);
  };
  return to_bf16(to_bf16(slope) * to_bf16(static_cast<float>(key_position)));
}

/// A causal mask, with an optional sliding window, ALiBi and attention sinks.
struct AttentionMask {
  int window = 0;                 ///< If positive, a query attends to itself and to `window - 1` earlier keys.
  const float* slopes = nullptr;  ///< Optional: the ALiBi slope of each local query head.
  /// Optional: each local query head's attention sink, the scaled score of one more key whose value is zero.
  /// `AttentionParts` exclude it, so that `MergeAttentionOp` adds it once.
  const float* sinks = nullptr;

  constexpr int get_first_visible_key(int position) const {
    return window > 0 ? std::max(0, position + 1 - window) : 0;
  }
  constexpr Range get_visible_keys(int position) const { return {get_first_visible_key(position), position + 1}; }
  constexpr Range get_visible_pages(int position) const {
    return {get_first_visible_key(position) / kPageTokens, position / kPageTokens + 1};
  }

  constexpr bool has_bias() const { return slopes != nullptr; }
  /// Returns the term that is added to the unscaled score of a query of `head` and the key at `key_position`.
  constexpr float get_bias(Index head, int key_position) const {
    return has_bias() ? compute_alibi_bias(slopes[head], key_position) : 0;
  }
};

}  // namespace rankwise
