#include "engine/kv_cache/page_table.hpp"

#include <algorithm>
#include <utility>

namespace rankwise {

std::int32_t PageTable::get_slot(Index position) const {
  if (spec_.is_expired_at(position)) return -1;
  const PageId page = entries_[spec_.is_recurrent ? 0 : position / kPageTokens];
  return page * kPageTokens + static_cast<std::int32_t>(position % kPageTokens);
}

void PageTable::resize(Index length) {
  const Index entry_count = spec_.get_entry_count(length);
  truncate(entry_count);
  while (std::ssize(entries_) < entry_count) entries_.push_back(allocate_page(std::ssize(entries_)));
}

PageId PageTable::allocate_page(Index index) {
  return has_congruent_pages_ ? pool_->allocate_congruent_page(index) : pool_->allocate_page(index);
}

void PageTable::truncate(Index entry_count) {
  for (; std::ssize(entries_) > entry_count; entries_.pop_back()) {
    if (std::ssize(entries_) > expired_count_) pool_->release_page(entries_.back());
  }
  expired_count_ = std::min(expired_count_, entry_count);
}

void PageTable::release_expired_pages(Index position) {
  if (spec_.is_expired_at(position)) return truncate(0);
  for (; expired_count_ < spec_.get_expired_entry_count(position); ++expired_count_) {
    if (get_page_count() > 0) {
      pool_->release_page(entries_[expired_count_]);
    } else {
      entries_.push_back(0);  // With `Request::assumed_cached_length`, the page was never allocated.
    }
  }
}

void PageTable::adopt_page(Index index, PageId page) {
  if (index < std::ssize(entries_)) {
    pool_->release_page(std::exchange(entries_[index], page));
  } else {
    entries_.push_back(page);
  }
}

void PageTable::fork_from(const PageTable& source, Index length, std::vector<PageCopy>& copies) {
  *this = source;
  for (const PageId page : get_entries().subspan(expired_count_)) pool_->retain_page(page);
  const Index first_mutable_index = spec_.is_recurrent ? 0 : length / kPageTokens;
  for (Index index = first_mutable_index; index < std::ssize(entries_); ++index) {
    adopt_page(index, copies.emplace_back(entries_[index], allocate_page(index)).target);
  }
}

}  // namespace rankwise
