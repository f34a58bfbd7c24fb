#pragma once

#include <functional>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "engine/kv_cache/page_table.hpp"
#include "layers/kv_cache_layout.hpp"

namespace rankwise {

/// One sequence's page tables, one for each KV cache group, and their entries in the prefix cache.
///
/// A tiled recurrent state cannot be shared, so the prefix cache holds snapshots of it, at some page boundaries.
class SequencePages {
 public:
  SequencePages(PagePool& pool, const KvCacheGroups& groups, std::string cache_namespace);

  std::span<const PageTable> get_tables() const { return tables_; }
  /// Returns the number of pages that the tables reference.
  Index get_page_count() const;
  /// Returns true if the pool has the pages that `resize(length)` allocates.
  bool can_resize(Index length) const;

  /// Allocates or releases pages at the end, so that the tables cover `length` positions. `length` must be at least
  /// `get_shared_length()`.
  void resize(Index length);
  /// Releases the pages that no query at `position` or later reads.
  void release_expired_pages(Index position);
  void release_all_pages();
  /// Replaces the tables with those of `source`, as `PageTable::fork_from` does.
  void fork_from(const SequencePages& source, Index length, std::vector<PageCopy>& copies);

  /// Returns the number of leading positions whose pages have passed through `share_pages`.
  Index get_shared_length() const { return shared_page_count_ * kPageTokens; }
  /// Shares the full pages of `tokens` from `get_shared_length()` on, as far as they are in the prefix cache or within
  /// the `cached_length` positions that the sequence has computed. Returns the new cached length. `get_rope_table_id`
  /// takes a position.
  Index share_pages(std::span<const Token> tokens, const std::function<Index(Index)>& get_rope_table_id,
                    Index cached_length);

  /// Returns the longest prefix of `tokens` beyond `get_shared_length()` that has all its pages and a snapshot in the
  /// prefix cache, or zero.
  Index find_snapshot_length(std::span<const Token> tokens, const std::function<Index(Index)>& get_rope_table_id);
  /// Makes the next chunk continue from the snapshot at `get_shared_length()`, which must exist.
  void restore_snapshot();
  /// Allocates the snapshots that the chunk of `positions` should write, as far as the pool has pages for them.
  void reserve_snapshots(Range positions, Index prompt_length);
  /// Returns the `StateTable` of the chunk of `positions`; it is empty without a tiled state. The next chunk may start
  /// anywhere from `committed_length` to the end of this one, which are at most `max_draft_length` apart.
  std::vector<std::int32_t> make_state_table(Range positions, Index committed_length);
  /// Releases the snapshots that the previous chunk read or wrote.
  void release_used_snapshots();

  /// Returns true if the sequence has ever referenced a page that another sequence wrote.
  bool has_reused_pages() const { return !reused_pages_.empty(); }
  /// Removes those pages from the prefix cache.
  void invalidate_reused_pages() { invalidate_pages(reused_pages_); }
  /// Removes every page that this sequence has inserted from the prefix cache.
  void invalidate_inserted_pages() { invalidate_pages(inserted_pages_); }

 private:
  struct Snapshot {
    Index length = 0;
    std::vector<PageId> pages;
  };

  /// In each group, uses the prefix cache's page for the next `tokens`, or else inserts the sequence's own page if it
  /// `is_filled`. Returns false, and changes nothing, if some group can do neither. It ignores the state's group,
  /// but inserts a new snapshot that ends with these `tokens`.
  bool share_next_page(std::span<const Token> tokens, Index rope_table_id, bool is_filled);
  /// Returns the keys of the page that follows `prefixes`, for every group but the state's.
  std::vector<PrefixKey> make_page_keys(std::span<const Token> tokens, Index rope_table_id,
                                        std::span<const PrefixId> prefixes) const;
  PrefixKey make_snapshot_key(std::span<const PrefixId> prefixes, Index entry) const;
  bool has_snapshot(std::span<const PrefixId> prefixes) const;
  void publish_snapshot();
  void release_snapshot(Snapshot& snapshot);
  /// Returns the id of the prefix that `key` completes.
  PrefixId share_page(PageTable& table, const PrefixKey& key);
  void invalidate_pages(std::set<CachedPage>& pages);

  PagePool& pool_;
  const KvCacheGroups& groups_;
  std::string cache_namespace_;
  std::vector<PageTable> tables_;
  std::vector<PrefixId> shared_prefixes_;  ///< For each group, the id of its first `shared_page_count_` pages.
  Index shared_page_count_ = 0;
  std::optional<Index> state_length_;    ///< The number of tokens in the state from which the next chunk continues.
  Snapshot source_snapshot_;             ///< That state, if it has pages and that length.
  std::vector<Snapshot> new_snapshots_;  ///< Those of the latest chunk, in order.
  Index branch_length_ = 0;              ///< Where the prompt leaves the prefix cache, as later prompts may too.
  // These two outlast `release_all_pages`, because a step's results may arrive after its pages are released.
  std::set<CachedPage> inserted_pages_;
  std::set<CachedPage> reused_pages_;
};

}  // namespace rankwise
