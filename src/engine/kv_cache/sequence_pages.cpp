#include "engine/kv_cache/sequence_pages.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

namespace rankwise {

SequencePages::SequencePages(PagePool& pool, const KvCacheGroups& groups, std::string cache_namespace)
    : pool_(pool), groups_(groups), cache_namespace_(std::move(cache_namespace)), shared_prefixes_(groups.size()) {
  for (const KvCacheSpec& spec : groups.specs) tables_.emplace_back(pool, spec, groups.has_congruent_pages);
}

Index SequencePages::get_page_count() const {
  return std::ranges::fold_left(tables_ | std::views::transform(&PageTable::get_page_count), Index{0}, std::plus{});
}

bool SequencePages::can_resize(Index length) const {
  Index missing_count = 0;
  for (const PageTable& table : tables_) {
    missing_count += std::max<Index>(0, table.get_spec().get_entry_count(length) - std::ssize(table.get_entries()));
  }
  return groups_.get_reservation(missing_count) <= pool_.get_available_count();
}

void SequencePages::resize(Index length) {
  for (PageTable& table : tables_) table.resize(length);
}

void SequencePages::release_expired_pages(Index position) {
  for (PageTable& table : tables_) table.release_expired_pages(position);
}

/// Releases the last page of every group first, so that it is evicted first: a lookup reaches a page only through its
/// predecessors, in all groups.
void SequencePages::release_all_pages() {
  Index entry_count = 0;
  for (const PageTable& table : tables_) entry_count = std::max(entry_count, std::ssize(table.get_entries()));
  while (entry_count-- > 0) {
    for (PageTable& table : tables_) table.truncate(entry_count);
  }
  state_length_.reset();
  release_used_snapshots();
  shared_page_count_ = branch_length_ = 0;
  std::ranges::fill(shared_prefixes_, 0);
}

void SequencePages::fork_from(const SequencePages& source, Index length, std::vector<PageCopy>& copies) {
  release_all_pages();
  for (auto [table, source_table] : std::views::zip(tables_, source.tables_))
    table.fork_from(source_table, length, copies);
  shared_prefixes_ = source.shared_prefixes_;
  shared_page_count_ = source.shared_page_count_;
  state_length_ = source.state_length_;
  source_snapshot_ = source.source_snapshot_;
  for (const PageId page : source_snapshot_.pages) pool_.retain_page(page);
}

std::vector<PrefixKey> SequencePages::make_page_keys(std::span<const Token> tokens, Index rope_table_id,
                                                     std::span<const PrefixId> prefixes) const {
  std::vector<PrefixKey> keys;
  for (const auto [group_index, parent] : std::views::enumerate(prefixes)) {
    if (groups_.specs[group_index].is_recurrent) continue;
    PrefixKey& key = keys.emplace_back(parent, group_index, rope_table_id);
    std::ranges::copy(tokens, key.tokens.begin());
    if (parent == 0) key.cache_namespace = cache_namespace_;
  }
  return keys;
}

Index SequencePages::share_pages(std::span<const Token> tokens, const std::function<Index(Index)>& get_rope_table_id,
                                 Index cached_length) {
  for (Index end = get_shared_length() + kPageTokens; end <= std::ssize(tokens); end += kPageTokens) {
    const auto page = tokens.subspan(end - kPageTokens, kPageTokens);
    const bool has_placeholder = page.back() < 0;
    if (has_placeholder || !share_next_page(page, get_rope_table_id(end - kPageTokens), cached_length >= end)) break;
    cached_length = std::max(cached_length, end);
    release_expired_pages(end);
  }
  return cached_length;
}

bool SequencePages::share_next_page(std::span<const Token> tokens, Index rope_table_id, bool is_filled) {
  const std::vector<PrefixKey> keys = make_page_keys(tokens, rope_table_id, shared_prefixes_);
  const auto is_cached = [&](const PrefixKey& key) { return pool_.contains_prefix(key); };
  if (!is_filled && !std::ranges::all_of(keys, is_cached)) return false;
  for (const PrefixKey& key : keys) shared_prefixes_[key.group_index] = share_page(tables_[key.group_index], key);
  ++shared_page_count_;
  publish_snapshot();
  return true;
}

PrefixId SequencePages::share_page(PageTable& table, const PrefixKey& key) {
  if (const std::optional<CachedPage> cached = pool_.acquire_prefix(key)) {
    table.adopt_page(shared_page_count_, cached->page);
    if (!inserted_pages_.contains(*cached)) reused_pages_.insert(*cached);
    return cached->prefix;
  }
  const CachedPage inserted = pool_.insert_prefix(key, table.get_entries()[shared_page_count_]);
  inserted_pages_.insert(inserted);
  return inserted.prefix;
}

void SequencePages::invalidate_pages(std::set<CachedPage>& pages) {
  for (const CachedPage cached : pages) pool_.erase_prefix(cached);
  pages.clear();
}

}  // namespace rankwise
