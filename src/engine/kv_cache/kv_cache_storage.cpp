#include "engine/kv_cache/kv_cache_storage.hpp"

#include <utility>

namespace rankwise {

KvCacheStorage::KvCacheStorage(Backend& backend, KvCacheLayout layout, Index page_count)
    : backend_(backend),
      layout_(std::move(layout)),
      page_count_(page_count),
      memory_(backend.allocate(page_count * layout_.page_bytes)) {
  std::vector<CacheRegion> regions;
  regions.reserve(layout_.regions.size());
  for (const auto& [offset, page_bytes, partition] : layout_.regions) {
    regions.push_back({page_count * offset, page_bytes, partition});
  }
  regions_ = backend.upload<CacheRegion>(regions);
  state_tiles_ = backend.upload<StateTile>(layout_.list_state_tiles(page_count));
}

std::vector<KvCacheView> KvCacheStorage::make_views(const StepArrays& arrays) const {
  const StepShape& shape = arrays.shape;
  std::vector<KvCacheView> views;
  views.reserve(layout_.layers.size());
  for (const auto& [group_index, region, first_state_tile] : layout_.layers) {
    std::byte* const data = memory_.get() + page_count_ * region.offset;
    views.push_back(
        {.data = data,
         .page_count = page_count_,
         .metadata = data + page_count_ * region.page_bytes,
         .batch = {arrays.get_sequences(group_index).data(), arrays.tables, shape.sequence_count, shape.decode_count},
         .slots = arrays.get_slots(group_index).data(),
         .states = {memory_.get(), get_data<StateTile>(state_tiles_) + first_state_tile,
                    static_cast<int>(layout_.groups.get_state_page_count()),
                    static_cast<int>(layout_.max_draft_length)}});
  }
  return views;
}

void KvCacheStorage::zero_pages(std::span<const std::int32_t> pages) const {
  const std::span regions(get_data<CacheRegion>(regions_), layout_.regions.size());
  backend_.run(ZeroPagesOp{memory_.get(), regions, pages, layout_.page_bytes});
}

void KvCacheStorage::copy_pages(std::span<const PageCopy> copies) const {
  const std::span regions(get_data<CacheRegion>(regions_), layout_.regions.size());
  backend_.run(CopyPagesOp{memory_.get(), regions, copies, layout_.page_bytes});
}

}  // namespace rankwise
