#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <optional>
#include <queue>
#include <string>
#include <vector>

#include "kernels/ops/kv_cache.hpp"

namespace rankwise {

using PageId = std::int32_t;

/// Identifies the tokens from a sequence's start to the end of a page. Ids are never reused; 0 is the empty prefix.
using PrefixId = std::uint64_t;

/// Everything that determines the contents of a full page. Keys are compared in full, so they cannot collide.
struct PrefixKey {
  PrefixId parent = 0;
  Index group_index = 0;
  Index rope_table_id = 0;
  std::array<Token, kPageTokens> tokens{};
  std::string cache_namespace;  ///< Set on the first page only: `parent` identifies it for later pages.

  auto operator<=>(const PrefixKey&) const = default;
};

/// An entry of the prefix cache.
struct CachedPage {
  PageId page = 0;
  PrefixId prefix = 0;

  auto operator<=>(const CachedPage&) const = default;
};

/// The KV cache's reference-counted pages. An unreferenced page in the prefix cache stays there until it is evicted.
class PagePool {
 public:
  /// With a positive `class_run_length`, pages are allocated by class. See `KvCacheGroups::class_run_length`.
  explicit PagePool(Index page_count, Index class_run_length = 0);

  /// Returns the number of unreferenced pages, including the evictable ones.
  Index get_unreferenced_count() const;
  /// The same, but every class counts only as many as the fullest one has.
  Index get_available_count() const;
  /// Returns the number of unreferenced pages in the prefix cache.
  Index get_evictable_count() const;

  /// Returns a page for entry `entry_index` of a page table: the lowest free one, which minimizes resident memory, or
  /// else the least recently used one.
  PageId allocate_page(Index entry_index);
  /// The same, but if pages are allocated by class, the id is `index` modulo `kPageClassCount`.
  PageId allocate_congruent_page(Index index);
  /// Adds a reference to a page that has one.
  void retain_page(PageId page) { ++entries_[page].reference_count; }
  void release_page(PageId page);

  bool contains_prefix(const PrefixKey& key) const { return prefix_index_.contains(key); }
  /// Returns the entry for `key`, without a reference.
  std::optional<CachedPage> find_prefix(const PrefixKey& key) const;
  /// Adds a reference to the page that is cached under `key`, if there is one.
  std::optional<CachedPage> acquire_prefix(const PrefixKey& key);
  /// Adds a full page to the prefix cache, which must not contain `key`.
  CachedPage insert_prefix(const PrefixKey& key, PageId page);
  /// Removes `cached` from the prefix cache, unless it has been evicted. Existing references stay valid.
  void erase_prefix(CachedPage cached);
  /// The same, for every entry.
  void clear_prefixes();

 private:
  using PrefixIndex = std::map<PrefixKey, CachedPage>;

  struct Entry {
    int reference_count = 0;
    std::optional<PrefixIndex::iterator> index_iterator;
    std::list<PageId>::iterator lru_iterator;  ///< Valid while the page is evictable.
  };

  /// The unreferenced pages of one class. List i has the ids that are i modulo the number of lists.
  struct FreeList {
    Index unused_count = 0;  ///< The number of pages, at the end, that have never been allocated.
    std::priority_queue<PageId, std::vector<PageId>, std::greater<>> free_pages;
    std::list<PageId> lru_pages;  ///< The evictable pages, least recently used first.

    Index size() const { return unused_count + std::ssize(free_pages) + std::ssize(lru_pages); }
  };

  FreeList& get_free_list(PageId page) { return free_lists_[page % free_lists_.size()]; }
  /// Removes a cached page from the prefix cache, and frees it if it is unreferenced.
  void remove_from_index(PageId page);

  Index page_count_;
  Index class_run_length_;
  std::vector<Entry> entries_;  ///< Up to the highest page that has been allocated.
  std::vector<FreeList> free_lists_;
  PrefixIndex prefix_index_;
  PrefixId last_prefix_ = 0;
};

}  // namespace rankwise
