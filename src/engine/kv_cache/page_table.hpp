#pragma once

#include <span>
#include <vector>

#include "engine/kv_cache/page_pool.hpp"
#include "layers/kv_cache_spec.hpp"

namespace rankwise {

/// One sequence's pages in one KV cache group.
class PageTable {
 public:
  /// See `KvCacheGroups::has_congruent_pages`.
  PageTable(PagePool& pool, const KvCacheSpec& spec, bool has_congruent_pages = false)
      : pool_(&pool), spec_(spec), has_congruent_pages_(has_congruent_pages || spec.state_page_count > 0) {}

  const KvCacheSpec& get_spec() const { return spec_; }
  /// An entry before the window keeps its index, but no longer references a page.
  std::span<const PageId> get_entries() const { return entries_; }
  /// Returns the number of pages that the table references.
  Index get_page_count() const { return std::ssize(entries_) - expired_count_; }
  /// Returns the cache slot of `position`, or -1 if the table has expired.
  std::int32_t get_slot(Index position) const;

  /// Allocates or releases pages at the end, so that the table covers `length` positions.
  void resize(Index length);
  /// Releases the entries from index `entry_count` on, if there are any.
  void truncate(Index entry_count);
  /// Releases the pages that no query at `position` or later reads.
  void release_expired_pages(Index position);
  /// Replaces or appends entry `index`, and takes over the caller's reference to `page`.
  void adopt_page(Index index, PageId page);
  /// Fills this empty table from `source`, which covers `length` positions. It references the pages that are final, and
  /// allocates a replacement for each one that is not, whose copy it appends to `copies`.
  void fork_from(const PageTable& source, Index length, std::vector<PageCopy>& copies);

 private:
  PageId allocate_page(Index index);

  PagePool* pool_;
  KvCacheSpec spec_;
  bool has_congruent_pages_;
  std::vector<PageId> entries_;
  Index expired_count_ = 0;  ///< This many leading entries have been released.
};

}  // namespace rankwise
