#include "layers/kv_cache_layout.hpp"

#include <map>
#include <ranges>
#include <tuple>

namespace rankwise {
namespace {

using TableSpecs = std::vector<KvCacheSpec>;

/// Returns the number of layers in a group. Large groups need few page tables, but the last group of each spec may be
/// partial, and its unused regions waste memory.
Index choose_group_size(std::span<const LayerCacheSpec> layer_specs) {
  constexpr Index kMinLayersPerUnusedRegion = 8;
  std::map<TableSpecs, Index> layers_by_spec;
  for (const LayerCacheSpec& layer : layer_specs) {
    if (layer.state_tile_bytes == 0) ++layers_by_spec[layer.tables];
  }
  if (layers_by_spec.empty()) return 1;
  const auto layer_counts = layers_by_spec | std::views::values;
  Index size = std::ranges::min(layer_counts);
  const auto wastes_memory = [&](Index count) {
    return (round_up(count, size) - count) * kMinLayersPerUnusedRegion > count;
  };
  while (std::ranges::any_of(layer_counts, wastes_memory)) --size;
  return size;
}

}  // namespace

bool KvCacheGroups::has_window() const { return std::ranges::any_of(specs, &KvCacheSpec::window); }

bool KvCacheGroups::has_recurrent_state() const { return std::ranges::any_of(specs, &KvCacheSpec::is_recurrent); }

bool KvCacheGroups::has_token_pages() const { return !std::ranges::all_of(specs, &KvCacheSpec::is_recurrent); }

std::optional<Index> KvCacheGroups::find_state_group() const {
  const auto found = std::ranges::find_if(specs, &KvCacheSpec::state_page_count);
  return found == specs.end() ? std::nullopt : std::optional(found - specs.begin());
}

Index KvCacheGroups::get_state_page_count() const {
  const std::optional<Index> index = find_state_group();
  return index ? specs[*index].state_page_count : 0;
}

bool KvCacheGroups::supports_rollback() const {
  return std::ranges::none_of(specs,
                              [](const KvCacheSpec& spec) { return spec.is_recurrent && spec.state_page_count == 0; });
}

bool KvCacheGroups::supports_prefix_caching() const {
  return supports_rollback() && has_token_pages() && std::ranges::none_of(specs, &KvCacheSpec::expiry_position);
}

Index KvCacheGroups::get_peak_page_count(Range positions, Index max_row_count) const {
  const auto count_pages = [&](Index length) {
    Index total = 0;
    for (const KvCacheSpec& spec : specs) {
      const Index entry_count = spec.get_entry_count(length);
      const Index window_page_count = ceil_div(spec.window + max_row_count, kPageTokens) + 1;
      total += spec.window == 0 ? entry_count : std::min(entry_count, window_page_count);
    }
    return total;
  };
  // The count only grows, except where a table expires.
  Index peak = count_pages(positions.end);
  for (const KvCacheSpec& spec : specs) {
    if (positions.contains(spec.expiry_position - 1)) peak = std::max(peak, count_pages(spec.expiry_position));
  }
  return peak;
}

Index KvCacheGroups::get_reservation(Index page_count) const {
  if (class_run_length == 0) return page_count;
  const Index max_run_count = page_count / (kPageClassCount * class_run_length) + size();
  return kPageClassCount * std::min(page_count, max_run_count * class_run_length);
}

Index KvCacheGroups::get_zeroed_page_count(Range positions) const {
  return std::ranges::count_if(specs, [&](const KvCacheSpec& spec) { return spec.needs_page_zeroing(positions); });
}

Index KvCacheGroups::get_token_capacity(Index page_count) const {
  const Index table_count = std::ranges::count_if(
      specs, [](const KvCacheSpec& spec) { return spec.expiry_position == 0 && spec.state_page_count == 0; });
  return std::max<Index>(0, page_count - get_state_page_count()) / std::max<Index>(1, table_count) * kPageTokens;
}

Index KvCacheGroups::find_chunk_end(Range positions) const {
  for (const KvCacheSpec& spec : specs) {
    if (spec.expiry_position > positions.begin) positions.end = std::min(positions.end, spec.expiry_position);
  }
  return positions.end;
}

KvCacheLayout::KvCacheLayout(std::span<const LayerCacheSpec> layer_specs) {
  using PageSize = std::tuple<Index, Index, PagePartition>;
  struct OpenGroup {
    Index index = 0;
    Index layer_count = 0;
    std::map<PageSize, std::size_t> used_region_counts;
  };
  const Index group_size = choose_group_size(layer_specs);
  std::map<TableSpecs, OpenGroup> open_groups;
  std::map<PageSize, std::vector<Region>> regions_by_size;

  for (const LayerCacheSpec& layer : layer_specs) {
    if (layer.state_tile_bytes > 0) {
      if (!groups.find_state_group()) groups.specs.append_range(layer.tables);
      layers.push_back({.group_index = groups.find_state_group().value(), .first_state_tile = state_tile_count});
      state_tile_count += layer.state_tile_count;
      state_tile_bytes = std::max(state_tile_bytes, layer.state_tile_bytes);
      continue;
    }
    OpenGroup& group = open_groups[layer.tables];
    if (group.layer_count % group_size == 0) {
      group = {.index = groups.size()};
      groups.specs.append_range(layer.tables);
    }
    ++group.layer_count;
    groups.is_split |= layer.partition.is_split;

    const PageSize size(layer.page_bytes, layer.metadata_bytes, layer.partition);
    std::vector<Region>& candidates = regions_by_size[size];
    const std::size_t region_index = group.used_region_counts[size]++;
    if (region_index == candidates.size()) {
      candidates.push_back(regions.emplace_back(page_bytes, layer.page_bytes, layer.partition));
      page_bytes += layer.page_bytes + layer.metadata_bytes;
    }
    layers.push_back({group.index, candidates[region_index]});
  }
}

}  // namespace rankwise
