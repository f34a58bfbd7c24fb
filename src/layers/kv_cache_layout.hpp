#pragma once

#include <optional>
#include <span>
#include <vector>

#include "kernels/ops/recurrent_state.hpp"
#include "layers/kv_cache_spec.hpp"

namespace rankwise {

/// A model's KV cache groups. A sequence has one page table for each, and all tables take pages from one pool.
struct KvCacheGroups {
  std::vector<KvCacheSpec> specs{KvCacheSpec{}};
  /// True if ranks divide the pages by class. The page count is then a multiple of `kPageClassCount`.
  bool is_split = false;
  /// If positive, entry i of a table is a page of class i / `class_run_length` mod `kPageClassCount`.
  Index class_run_length = 0;
  /// If true, `class_run_length` is 1, and the id of entry i is instead i modulo `kPageClassCount`, which spreads a
  /// short sequence over the ranks. A tiled state's entries always are, if `class_run_length` is positive.
  bool has_congruent_pages = false;

  Index size() const { return std::ssize(specs); }
  Index get_page_multiple() const { return is_split ? kPageClassCount : 1; }
  bool has_window() const;
  bool has_recurrent_state() const;
  /// Returns true if some group's pages grow with the sequence.
  bool has_token_pages() const;
  /// Returns the index of the one group that holds the tiled states of all layers.
  std::optional<Index> find_state_group() const;
  /// Returns the page count of that group's table, or zero.
  Index get_state_page_count() const;
  /// Returns true if rejected draft tokens can be undone.
  bool supports_rollback() const;
  /// Returns true if every full page depends only on its prefix and is final, and every state has snapshots.
  bool supports_prefix_caching() const;

  /// Returns the peak page count of a sequence that grows over `positions`, by up to `max_row_count` rows a step.
  Index get_peak_page_count(Range positions, Index max_row_count) const;
  /// Returns the amount of `PagePool::get_available_count` that appending `page_count` entries to a sequence's tables
  /// may take. It is more than `page_count` if they may concentrate on a class.
  Index get_reservation(Index page_count) const;
  /// Returns the number of pages beyond its peak with which a sequence that runs alone obtains every reservation.
  Index get_reservation_slack() const { return 2 * size() * class_run_length * kPageClassCount; }
  /// Returns the number of pages that a chunk of these `positions` zeroes.
  Index get_zeroed_page_count(Range positions) const;
  /// Returns the number of tokens that `page_count` pages hold, in sequences that no window has truncated.
  /// With a tiled state, they are in one sequence.
  Index get_token_capacity(Index page_count) const;
  /// Returns the end of the longest leading part of `positions` that crosses no `expiry_position`.
  Index find_chunk_end(Range positions) const;
};

/// Assigns each layer to a group, and to a region of the cache's memory.
///
/// Layers with equal specs share a page table. A page belongs to one table at a time, so layers of different groups
/// share a region, if their pages have equal sizes. To fill every page, groups have nearly equal layer counts: 21 full
/// and 7 window layers form four groups of 7. Groups are the same on every rank; regions are not.
///
/// Layers with a tiled state have no regions. They form one group, whose tiles fill its pages in every region.
struct KvCacheLayout {
  /// In a cache of n pages, a region's pages start at byte `n * offset`, and their metadata follows them.
  struct Region {
    Index offset = 0;
    Index page_bytes = 0;
    PagePartition partition;
  };
  struct Layer {
    Index group_index = 0;  ///< Of its first table.
    Region region;
    Index first_state_tile = 0;
  };

  explicit KvCacheLayout(std::span<const LayerCacheSpec> layer_specs);

  /// Completes a layout that has tiled states, given the incomplete layouts of all ranks. A state gets as many pages
  /// as the largest state needs of the largest pages. A rank whose pages are too small for its state adds a region.
  void assign_state_pages(std::span<const KvCacheLayout> rank_layouts);
  /// Returns the tiles of every layer's state, in a cache of `page_count` pages.
  std::vector<StateTile> list_state_tiles(Index page_count) const;

  KvCacheGroups groups{.specs = {}};
  std::vector<Layer> layers;
  std::vector<Region> regions;
  Index page_bytes = 0;        ///< Summed over `regions`, including metadata.
  Index state_tile_count = 0;  ///< Summed over `layers`.
  Index state_tile_bytes = 0;
  Index max_draft_length = 0;  ///< The number of tokens that tiled states can undo.
};

}  // namespace rankwise
