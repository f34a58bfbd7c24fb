#include "layers/kv_cache_layout.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <set>

#include "support/host_matrix.hpp"

namespace rankwise::testing {
namespace {

TEST_CASE("window and full layers form groups that fill a page") {
  const auto [full_count, window_count, group_count, layers_per_page] = GENERATE(table<Index, Index, Index, Index>(
      {{28, 0, 1, 28}, {0, 32, 1, 32}, {21, 7, 4, 7}, {13, 13, 2, 13}, {8, 40, 6, 8}, {10, 52, 13, 5}}));
  std::vector<LayerCacheSpec> layers(full_count, {.page_bytes = 16});
  layers.insert(layers.end(), window_count, {{{.window = 9}}, 16});
  const KvCacheLayout layout(layers);
  CHECK(layout.groups.size() == group_count);
  CHECK(layout.page_bytes == 16 * layers_per_page);
  CHECK(layout.groups.get_token_capacity(3 * group_count) == 3 * kPageTokens);
}

TEST_CASE("layers overlap in memory only if their page tables differ and their pages coincide") {
  const std::array<std::vector<KvCacheSpec>, 4> table_specs{
      {{{}}, {{.window = 9}}, {{.is_recurrent = true}}, {{}, {.expiry_position = 70}}}};
  Random random(1);
  for (int trial = 0; trial < 100; ++trial) {
    std::vector<LayerCacheSpec> specs(1 + sample_uniform_index(random, 20));
    for (LayerCacheSpec& spec : specs) {
      spec = {table_specs.at(sample_uniform_index(random, 1 + trial % 4)), 16 * sample_uniform_index(random, 3),
              16 * sample_uniform_index(random, 2)};
    }
    const KvCacheLayout layout(specs);
    const auto get_bytes = [&](std::size_t index) {
      return Range{0, specs[index].page_bytes + specs[index].metadata_bytes}.shift_by(
          layout.layers[index].region.offset);
    };
    for (std::size_t i = 0; i < specs.size(); ++i) {
      const KvCacheLayout::Layer& layer = layout.layers[i];
      REQUIRE(std::ranges::equal(std::span(layout.groups.specs).subspan(layer.group_index, specs[i].tables.size()),
                                 specs[i].tables));
      REQUIRE((get_bytes(i).end <= layout.page_bytes && layer.region.page_bytes == specs[i].page_bytes));
      for (std::size_t j = 0; j < i; ++j) {
        if (get_bytes(i).intersect(get_bytes(j)).empty()) continue;
        REQUIRE((layer.group_index != layout.layers[j].group_index && get_bytes(i) == get_bytes(j) &&
                 specs[i].page_bytes == specs[j].page_bytes));
      }
    }
  }
}

TEST_CASE("the tiles of different states and the pages of other sequences never overlap") {
  constexpr Index kTileBytes = 64;
  Random random(2);
  for (int trial = 0; trial < 100; ++trial) {
    const bool is_split = trial % 2 == 1;
    std::vector<KvCacheLayout> ranks;
    for (int rank = 0; rank < 3; ++rank) {
      const Index block_bytes = 32 * (1 + sample_uniform_index(random, 8));
      const auto begin = static_cast<int>(sample_uniform_index(random, kPageClassCount));
      const PagePartition partition{true, begin, begin + 16 * static_cast<int>(sample_uniform_index(random, 4))};
      const LayerCacheSpec full =
          is_split ? LayerCacheSpec{.page_bytes = block_bytes * (partition.end - begin) / kPageClassCount,
                                    .partition = partition}
                   : LayerCacheSpec{.page_bytes = block_bytes * sample_uniform_index(random, 3)};
      const LayerCacheSpec recurrent{.tables = {{.is_recurrent = true, .state_page_count = 1}},
                                     .state_tile_count = sample_uniform_index(random, 40),
                                     .state_tile_bytes = kTileBytes};
      ranks.emplace_back(std::array{recurrent, full, recurrent, full});
    }
    for (KvCacheLayout layout : ranks) {
      layout.assign_state_pages(ranks);
      const Index page_multiple = layout.groups.get_page_multiple();
      const Index page_count = 2 * layout.groups.get_state_page_count();
      std::set<Index> offsets;
      for (const StateTile& tile : layout.list_state_tiles(page_count)) {
        // The state has the odd runs of page ids.
        const Index page = tile.entry + (tile.entry / page_multiple + 1) * page_multiple;
        const Index offset = tile.offset + page * tile.page_stride;
        const auto contains_tile = [&](const KvCacheLayout::Region& region) {
          const Range bytes =
              CacheRegion{page_count * region.offset, region.page_bytes, region.partition}.get_bytes(page);
          return bytes.contains(offset) && bytes.contains(offset + kTileBytes - 1);
        };
        const auto next = offsets.lower_bound(offset - kTileBytes + 1);
        REQUIRE((std::ranges::any_of(layout.regions, contains_tile) &&
                 (next == offsets.end() || *next >= offset + kTileBytes)));
        offsets.insert(offset);
      }
      REQUIRE(std::ssize(offsets) == layout.state_tile_count);
    }
  }
}

}  // namespace
}  // namespace rankwise::testing
