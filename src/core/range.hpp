#pragma once

#include <algorithm>
#include <cstdint>

namespace rankwise {

using Index = std::int64_t;
using Token = std::int32_t;

template <class T>
constexpr T ceil_div(T value, std::type_identity_t<T> divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
constexpr T round_up(T value, std::type_identity_t<T> multiple) {
  return ceil_div(value, multiple) * multiple;
}

/// The half-open interval [begin, end).
struct Range {
  Index begin = 0;
  Index end = 0;

  constexpr Index size() const { return end - begin; }
  constexpr bool empty() const { return end <= begin; }
  constexpr bool contains(Index index) const { return begin <= index && index < end; }
  constexpr Range shift_by(Index offset) const { return {begin + offset, end + offset}; }
  constexpr Range intersect(Range other) const {
    const Index first = std::max(begin, other.begin);
    return {first, std::max(first, std::min(end, other.end))};
  }
  constexpr bool operator==(const Range&) const = default;
};

/// Returns part `part_index` of `item_count` items in `part_count` contiguous parts, whose sizes differ by at most 1.
constexpr Range partition_evenly(Index item_count, Index part_index, Index part_count) {
  return {part_index * item_count / part_count, (part_index + 1) * item_count / part_count};
}

}  // namespace rankwise
