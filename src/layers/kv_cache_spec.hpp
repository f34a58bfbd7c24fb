#pragma once

#include <algorithm>
#include <compare>
#include <vector>

#include "kernels/ops/kv_cache.hpp"

namespace rankwise {

/// Specifies the pages that one page table retains. By default, one for every `kPageTokens` positions.
struct KvCacheSpec {
  /// If positive, a query reads only this many positions, and older pages expire.
  Index window = 0;
  /// The table holds a recurrent state, which every token changes, in a fixed number of pages.
  bool is_recurrent = false;
  /// If positive, queries from this position on do not read the table, and all of its pages expire.
  /// No step has rows of one sequence on both sides of it.
  Index expiry_position = 0;
  /// If positive, the state is tiled: it has this many pages, a step describes it with a `StateTable`, and it supports
  /// snapshots and rollback. Any other recurrent state has one page. `KvCacheLayout` chooses the count.
  Index state_page_count = 0;

  auto operator<=>(const KvCacheSpec&) const = default;

  constexpr bool is_expired_at(Index position) const { return expiry_position > 0 && position >= expiry_position; }

  /// Returns the number of entries in the table of a sequence of `length` tokens, including those before the window.
  constexpr Index get_entry_count(Index length) const {
    if (is_expired_at(length - 1)) return 0;
    return is_recurrent ? std::min<Index>(1, length) * std::max<Index>(1, state_page_count)
                        : ceil_div(length, kPageTokens);
  }

  /// Returns the number of leading entries that lie before the window of the query at `position`.
  constexpr Index get_expired_entry_count(Index position) const {
    return window == 0 ? 0 : std::max<Index>(0, position + 1 - window) / kPageTokens;
  }

  /// Returns true if a chunk of these `positions` starts a page without filling it. Attention multiplies the unwritten
  /// slots of such a page by zero, so it is zeroed first: a NaN left by its previous owner would reach this sequence.
  constexpr bool needs_page_zeroing(Range positions) const {
    const Index used_slot_count = positions.end % kPageTokens;
    return !is_recurrent && !is_expired_at(positions.begin) && used_slot_count > 0 &&
           used_slot_count <= positions.size();
  }
};

/// What one layer stores in the KV cache.
struct LayerCacheSpec {
  /// The layer's page tables, which are the same on every rank. In `Batch::pages`, each follows the one before.
  std::vector<KvCacheSpec> tables{KvCacheSpec{}};
  Index page_bytes = 0;      ///< On this rank; a mean if `partition` is split, and otherwise a multiple of 16.
  Index metadata_bytes = 0;  ///< For each page. The layer writes metadata before it reads it, so it is never zeroed.
  PagePartition partition;
  Index state_tile_count = 0;  ///< On this rank. A layer with a tiled state has no `page_bytes`.
  Index state_tile_bytes = 0;
};

}  // namespace rankwise
