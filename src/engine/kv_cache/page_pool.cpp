#include "engine/kv_cache/page_pool.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

#include "core/error.hpp"

namespace rankwise {

PagePool::PagePool(Index page_count, Index class_run_length)
    : page_count_(page_count),
      class_run_length_(class_run_length),
      free_lists_(class_run_length > 0 ? kPageClassCount : 1) {
  for (FreeList& list : free_lists_) list.unused_count = page_count / std::ssize(free_lists_);
}

Index PagePool::get_unreferenced_count() const {
  return std::ranges::fold_left(free_lists_ | std::views::transform(&FreeList::size), Index{0}, std::plus{});
}

Index PagePool::get_available_count() const {
  return std::ssize(free_lists_) * std::ranges::min(free_lists_ | std::views::transform(&FreeList::size));
}

Index PagePool::get_evictable_count() const {
  Index count = 0;
  for (const FreeList& list : free_lists_) count += std::ssize(list.lru_pages);
  return count;
}

PageId PagePool::allocate_page(Index entry_index) {
  // `get_page_class` is its own inverse, so it also gives the lowest id of a class.
  return allocate_congruent_page(class_run_length_ > 0 ? get_page_class(entry_index / class_run_length_) : 0);
}

PageId PagePool::allocate_congruent_page(Index index) {
  const auto first_page = static_cast<PageId>(index % std::ssize(free_lists_));
  FreeList& list = get_free_list(first_page);
  require(list.size() > 0, "the scheduler allocated more than the KV cache's {} pages", page_count_);
  if (list.free_pages.empty()) {
    if (list.unused_count > 0) {
      const Index page = first_page + page_count_ - list.unused_count-- * std::ssize(free_lists_);
      entries_.resize(std::max(std::ssize(entries_), page + 1));
      list.free_pages.push(static_cast<PageId>(page));
    } else {
      remove_from_index(list.lru_pages.front());
    }
  }
  const PageId page = list.free_pages.top();
  list.free_pages.pop();
  entries_[page].reference_count = 1;
  return page;
}

void PagePool::release_page(PageId page) {
  Entry& entry = entries_[page];
  if (--entry.reference_count > 0) return;
  FreeList& list = get_free_list(page);
  if (entry.index_iterator) {
    entry.lru_iterator = list.lru_pages.insert(list.lru_pages.end(), page);
  } else {
    list.free_pages.push(page);
  }
}

std::optional<CachedPage> PagePool::find_prefix(const PrefixKey& key) const {
  const auto found = prefix_index_.find(key);
  return found == prefix_index_.end() ? std::nullopt : std::optional(found->second);
}

std::optional<CachedPage> PagePool::acquire_prefix(const PrefixKey& key) {
  const auto found = prefix_index_.find(key);
  if (found == prefix_index_.end()) return std::nullopt;
  Entry& entry = entries_[found->second.page];
  if (entry.reference_count++ == 0) get_free_list(found->second.page).lru_pages.erase(entry.lru_iterator);
  return found->second;
}

CachedPage PagePool::insert_prefix(const PrefixKey& key, PageId page) {
  const CachedPage cached{page, ++last_prefix_};
  entries_[page].index_iterator = prefix_index_.emplace(key, cached).first;
  return cached;
}

void PagePool::erase_prefix(CachedPage cached) {
  const auto& iterator = entries_[cached.page].index_iterator;
  if (iterator && (*iterator)->second == cached) remove_from_index(cached.page);
}

void PagePool::clear_prefixes() {
  while (!prefix_index_.empty()) remove_from_index(prefix_index_.begin()->second.page);
}

void PagePool::remove_from_index(PageId page) {
  Entry& entry = entries_[page];
  if (const auto iterator = std::exchange(entry.index_iterator, std::nullopt)) prefix_index_.erase(*iterator);
  if (entry.reference_count > 0) return;
  get_free_list(page).lru_pages.erase(entry.lru_iterator);
  get_free_list(page).free_pages.push(page);
}

}  // namespace rankwise
