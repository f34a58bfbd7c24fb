#pragma once

// The division of KV pages among the ranks that share a KV head. A block is one KV head's part of one page.

#include <algorithm>

#include "core/range.hpp"

namespace rankwise {

/// Page ids fall into this many classes. Each aligned run of this many ids has one page of every class.
inline constexpr int kPageClassCount = 32;

/// Reverses the low five bits of `page`, so that consecutive ids are spread evenly over any range of classes.
constexpr int get_page_class(Index page) {
  const auto bits = static_cast<int>(page);
  return (bits & 1) << 4 | (bits & 2) << 2 | (bits & 4) | (bits & 8) >> 2 | (bits & 16) >> 4;
}

/// The blocks that one rank stores. The pair of a local KV head and a page class has the index
/// `kv_head * kPageClassCount + page_class`, and the rank owns the pairs in [begin, end). So only its first and last
/// KV head can be partial. Blocks are stored in the order of page run, page class and KV head.
struct PagePartition {
  bool is_split = false;  ///< If false, the rank stores every block of its KV heads, and the other fields are unused.
  int begin = 0;          ///< Less than `kPageClassCount`.
  int end = 0;

  auto operator<=>(const PagePartition&) const = default;

  constexpr Range get_classes(Index kv_head) const {
    const Range all{0, kPageClassCount};
    return is_split ? all.intersect(Range{begin, end}.shift_by(-kv_head * kPageClassCount)) : all;
  }
  constexpr bool owns_block(Index page, Index kv_head) const {
    return !is_split || Range{begin, end}.contains(kv_head * kPageClassCount + get_page_class(page));
  }
  /// Returns the indices of the owned blocks of `page`, in a partition that `is_split`.
  constexpr Range get_blocks(Index page) const {
    const auto count_blocks_before = [&](int page_class) {
      const int in_run = end / kPageClassCount * page_class + std::min(end % kPageClassCount, page_class);
      return page / kPageClassCount * (end - begin) + in_run - std::min(begin, page_class);
    };
    return {count_blocks_before(get_page_class(page)), count_blocks_before(get_page_class(page) + 1)};
  }
};

}  // namespace rankwise
