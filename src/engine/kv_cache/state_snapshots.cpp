// The parts of `SequencePages` that handle a recurrent state of several pages: its table, and its snapshots.

#include <algorithm>
#include <array>
#include <ranges>

#include "engine/kv_cache/sequence_pages.hpp"

namespace rankwise {
namespace {

/// Prompts that share a prefix usually differ in a short suffix, so a prompt has snapshots at these distances, in
/// pages, before its last page boundary.
constexpr std::array<Index, 4> kSnapshotDistances{0, 1, 2, 4};
/// A snapshot is worth its memory only if the prefix is at least this many times as long as that distance.
constexpr Index kMinPrefixPerDistance = 8;
/// A long prompt also has a snapshot at every multiple of this many pages.
constexpr Index kSnapshotInterval = 64;

bool is_snapshot_boundary(Index page_index, Index last_page_index) {
  const Index distance = last_page_index - page_index;
  return page_index % kSnapshotInterval == 0 ||
         (std::ranges::contains(kSnapshotDistances, distance) && distance * kMinPrefixPerDistance <= last_page_index);
}

}  // namespace

PrefixKey SequencePages::make_snapshot_key(std::span<const PrefixId> prefixes, Index entry) const {
  // A state's group has no prefix ids. Those of any other group identify the tokens.
  return {.parent = std::ranges::max(prefixes),
          .group_index = groups_.find_state_group().value_or(0),
          .tokens = {static_cast<Token>(entry)}};
}

bool SequencePages::has_snapshot(std::span<const PrefixId> prefixes) const {
  return std::ranges::all_of(std::views::iota(Index{0}, groups_.get_state_page_count()),
                             [&](Index entry) { return pool_.contains_prefix(make_snapshot_key(prefixes, entry)); });
}

Index SequencePages::find_snapshot_length(std::span<const Token> tokens,
                                          const std::function<Index(Index)>& get_rope_table_id) {
  Index snapshot_length = 0;
  std::vector<PrefixId> prefixes = shared_prefixes_;
  for (Index begin = get_shared_length(); begin + kPageTokens <= std::ssize(tokens); begin += kPageTokens) {
    for (const PrefixKey& key :
         make_page_keys(tokens.subspan(begin, kPageTokens), get_rope_table_id(begin), prefixes)) {
      const std::optional<CachedPage> cached = pool_.find_prefix(key);
      if (!cached) return snapshot_length;
      prefixes[key.group_index] = cached->prefix;
    }
    branch_length_ = begin + kPageTokens;
    if (has_snapshot(prefixes)) snapshot_length = branch_length_;
  }
  return snapshot_length;
}

void SequencePages::restore_snapshot() {
  release_snapshot(source_snapshot_);
  state_length_ = source_snapshot_.length = get_shared_length();
  for (Index entry = 0; entry < groups_.get_state_page_count(); ++entry) {
    const CachedPage cached = pool_.acquire_prefix(make_snapshot_key(shared_prefixes_, entry)).value();
    if (!inserted_pages_.contains(cached)) reused_pages_.insert(cached);
    source_snapshot_.pages.push_back(cached.page);
  }
}

void SequencePages::reserve_snapshots(Range positions, Index prompt_length) {
  const Index page_count = groups_.get_state_page_count();
  const Index last_page_index = (prompt_length - 1) / kPageTokens;
  // The latest come first, in case the pool runs out.
  for (Index index = std::min(last_page_index, positions.end / kPageTokens); index * kPageTokens > positions.begin;
       --index) {
    if (index * kPageTokens != branch_length_ && !is_snapshot_boundary(index, last_page_index)) continue;
    if (pool_.get_available_count() < page_count) break;
    Snapshot& snapshot = *new_snapshots_.emplace(new_snapshots_.begin(), index * kPageTokens);
    for (Index entry = 0; entry < page_count; ++entry) snapshot.pages.push_back(pool_.allocate_congruent_page(entry));
  }
}

std::vector<std::int32_t> SequencePages::make_state_table(Range positions, Index committed_length) {
  const std::optional<Index> group_index = groups_.find_state_group();
  if (!group_index) return {};
  std::vector words{static_cast<std::int32_t>(new_snapshots_.size() + 1)};
  const auto add_state = [&](Index length, std::span<const PageId> pages) {
    words.push_back(static_cast<std::int32_t>(length));
    words.append_range(pages);
  };
  const std::span<const PageId> own_pages = tables_[*group_index].get_entries();
  // Without a length, the sequence starts here: at zero, or at `Request::assumed_cached_length`.
  const Index source_length = state_length_.value_or(positions.begin);
  const bool reads_snapshot = !source_snapshot_.pages.empty() && source_snapshot_.length == source_length;
  add_state(source_length, reads_snapshot ? source_snapshot_.pages : own_pages);
  for (const Snapshot& snapshot : new_snapshots_) add_state(snapshot.length, snapshot.pages);
  state_length_ = std::clamp(committed_length, source_length, positions.end);
  add_state(*state_length_, own_pages);
  return words;
}

void SequencePages::publish_snapshot() {
  const auto snapshot = std::ranges::find(new_snapshots_, get_shared_length(), &Snapshot::length);
  if (snapshot == new_snapshots_.end()) return;
  for (const auto [entry, page] : std::views::enumerate(snapshot->pages)) {
    const PrefixKey key = make_snapshot_key(shared_prefixes_, entry);
    if (!pool_.contains_prefix(key)) inserted_pages_.insert(pool_.insert_prefix(key, page));
  }
}

void SequencePages::release_used_snapshots() {
  for (Snapshot& snapshot : new_snapshots_) release_snapshot(snapshot);
  new_snapshots_.clear();
  if (source_snapshot_.length != state_length_) release_snapshot(source_snapshot_);
}

void SequencePages::release_snapshot(Snapshot& snapshot) {
  for (const PageId page : snapshot.pages) pool_.release_page(page);
  snapshot.pages.clear();
}

}  // namespace rankwise
