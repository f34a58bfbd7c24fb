// The parts of `KvCacheLayout` that store recurrent states in the pages of other layers.

#include <algorithm>

#include "layers/kv_cache_layout.hpp"

namespace rankwise {
namespace {

/// Calls `visit(region, offset)` for each tile that fits in page `page`, where `offset` is relative to the region.
void visit_page_tiles(const KvCacheLayout& layout, Index page, const auto& visit) {
  for (const KvCacheLayout::Region& region : layout.regions) {
    const Range bytes = CacheRegion{0, region.page_bytes, region.partition}.get_bytes(page);
    for (Index offset = bytes.begin; offset + layout.state_tile_bytes <= bytes.end; offset += layout.state_tile_bytes) {
      visit(region, offset);
    }
  }
}

/// Returns the number of tiles that fit in the first `page_count` pages.
Index count_page_tiles(const KvCacheLayout& layout, Index page_count) {
  Index tile_count = 0;
  for (const KvCacheLayout::Region& region : layout.regions) {
    const CacheRegion pages{0, region.page_bytes, region.partition};
    for (Index page = 0; page < std::min<Index>(page_count, kPageClassCount); ++page) {
      tile_count +=
          pages.get_bytes(page).size() / layout.state_tile_bytes * ceil_div(page_count - page, kPageClassCount);
    }
  }
  return tile_count;
}

}  // namespace

void KvCacheLayout::assign_state_pages(std::span<const KvCacheLayout> rank_layouts) {
  Index max_tile_count = 0;
  Index max_capacity = 0;
  for (const KvCacheLayout& rank : rank_layouts) {
    max_tile_count = std::max(max_tile_count, rank.state_tile_count);
    max_capacity = std::max(max_capacity, count_page_tiles(rank, kPageClassCount));
  }
  const Index page_count = round_up(max_capacity == 0 ? 1 : ceil_div(max_tile_count * kPageClassCount, max_capacity),
                                    groups.get_page_multiple());
  std::ranges::find_if(groups.specs, &KvCacheSpec::state_page_count)->state_page_count = page_count;
  if (groups.is_split) {
    groups.class_run_length = 1;
    groups.has_congruent_pages = true;
  }

  const Index missing_count = state_tile_count - count_page_tiles(*this, page_count);
  if (missing_count <= 0) return;
  page_bytes += regions.emplace_back(page_bytes, ceil_div(missing_count, page_count) * state_tile_bytes).page_bytes;
}

std::vector<StateTile> KvCacheLayout::list_state_tiles(Index page_count) const {
  std::vector<StateTile> tiles;
  // Entry i is a page whose id is i modulo the page multiple, so it has the size and the alignment of page i.
  for (Index entry = 0; entry < groups.get_state_page_count(); ++entry) {
    visit_page_tiles(*this, entry, [&](const Region& region, Index offset) {
      tiles.push_back({page_count * region.offset + offset - entry * region.page_bytes,
                       static_cast<std::int32_t>(region.page_bytes), static_cast<std::int32_t>(entry)});
    });
  }
  tiles.resize(state_tile_count);
  return tiles;
}

}  // namespace rankwise
