#pragma once

// The layout of one rank's attention heads.

#include <algorithm>
#include <cstdint>

#include "core/range.hpp"

namespace rankwise {

/// Replaces `std::popcount`, for which nvcc silently generates wrong device code.
constexpr int count_set_bits(std::uint64_t bits) {
  int count = 0;
  for (; bits != 0; bits &= bits - 1) ++count;
  return count;
}

/// One rank's attention heads. Its first and last group may be partial.
struct Heads {
  int query_count = 0;
  int kv_count = 0;
  int group_size = 1;    ///< Query heads per KV head in the whole model.
  int group_offset = 0;  ///< The query heads of the first group that belong to lower ranks.
  int key_size = 0;
  int value_size = 0;
  /// Zero, unless pruned heads make the groups uneven. Then bit h is set if query head h starts a group.
  std::uint64_t group_starts = 0;

  constexpr int get_kv_head(int query_head) const {
    if (group_starts != 0) return count_set_bits(group_starts << (63 - query_head)) - 1;
    return (query_head + group_offset) / group_size;
  }
  constexpr Range get_query_heads(int kv_head) const {
    if (group_starts == 0) {
      return Range{0, group_size}.shift_by(Index{kv_head} * group_size - group_offset).intersect({0, query_count});
    }
    std::uint64_t starts = group_starts;
    for (int i = 0; i < kv_head; ++i) starts &= starts - 1;
    const auto find_lowest_bit = [](std::uint64_t bits) { return count_set_bits(~bits & (bits - 1)); };
    return {find_lowest_bit(starts), std::min(query_count, find_lowest_bit(starts & (starts - 1)))};
  }

  /// Returns an upper bound on the local query heads of one KV head.
  constexpr int get_max_group_size() const { return std::min(group_size, query_count); }

  /// These return the columns of each part of a local [Q|K|V] row.
  constexpr Range get_query_columns() const { return {0, Index{query_count} * key_size}; }
  constexpr Range get_key_columns() const {
    return Range{0, Index{kv_count} * key_size}.shift_by(get_query_columns().end);
  }
  constexpr Range get_value_columns() const {
    return Range{0, Index{kv_count} * value_size}.shift_by(get_key_columns().end);
  }

  constexpr Index get_output_width() const { return Index{query_count} * value_size; }
  constexpr Index get_kv_elements_per_token() const { return Index{kv_count} * (key_size + value_size); }
  /// Returns the zero-padded size of sparse attention's minimum or maximum of a page's keys.
  constexpr Index get_key_bound_size() const { return round_up(key_size, 32); }
  /// Linear attention's state is [KV heads, key size, state width]: Σ φ(k)ᵀ v, then Σ φ(k)ᵀ, then padding.
  constexpr Index get_state_width() const { return round_up(value_size + 1, 16); }
  constexpr Index get_state_size() const { return Index{kv_count} * key_size * get_state_width(); }
};

}  // namespace rankwise
