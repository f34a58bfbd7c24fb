#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace rankwise {

/// An open-addressing hash table of fixed capacity, so insertion never allocates. A slot is free if `empty()`.
template <class Slot>
class FlatTable {
 public:
  explicit FlatTable(std::size_t capacity) : slots_(std::bit_ceil(2 * capacity + 2)) {}

  /// Returns the slot that satisfies `matches_key`, or else the free slot in which to insert that key.
  template <class Predicate>
  const Slot& find(std::uint64_t hash, const Predicate& matches_key) const {
    return slots_[find_index(hash, matches_key)];
  }
  template <class Predicate>
  Slot& find(std::uint64_t hash, const Predicate& matches_key) {
    return slots_[find_index(hash, matches_key)];
  }

 private:
  template <class Predicate>
  std::size_t find_index(std::uint64_t hash, const Predicate& matches_key) const {
    constexpr std::uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
    const std::size_t mask = slots_.size() - 1;
    std::size_t index = hash * kGoldenRatio >> std::countl_zero(mask);
    while (!slots_[index].empty() && !matches_key(slots_[index])) index = (index + 1) & mask;
    return index;
  }

  std::vector<Slot> slots_;
};

}  // namespace rankwise
