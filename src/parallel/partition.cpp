#include "parallel/partition.hpp"

#include <algorithm>
#include <numeric>

#include "core/error.hpp"

namespace rankwise {

std::vector<Index> partition_units(Shard shard, std::span<const Index> live, Index group_size) {
  const Range local_items = partition_units(shard, std::ssize(live));
  std::vector<Index> units;
  for (const Index item : live.subspan(local_items.begin, local_items.size())) {
    if (units.empty() || units.back() != item / group_size) units.push_back(item / group_size);
  }
  return units;
}

HeadLayout::HeadLayout(int query_count, int kv_count, int key_size, int value_size) {
  require(query_count > 0 && kv_count > 0 && key_size > 0 && value_size > 0,
          "attention needs positive head counts and sizes, but has {} query heads, {} KV heads, and sizes {} and {}",
          query_count, kv_count, key_size, value_size);
  constexpr int kMaxHeadCount = 1024;
  require(query_count <= kMaxHeadCount && std::max(key_size, value_size) <= kMaxHeadDim,
          "{} heads of size {} exceed the limit of {} heads of size {}", query_count, std::max(key_size, value_size),
          kMaxHeadCount, kMaxHeadDim);
  require(query_count % kv_count == 0,
          "{} query heads cannot be grouped over {} KV heads; the first must be a multiple of the second", query_count,
          kv_count);
  global_heads_ = {query_count, kv_count, query_count / kv_count, 0, key_size, value_size};
}

Range HeadLayout::get_query_range(Shard shard) const {
  return partition_units(shard, live_ ? std::ssize(*live_) : global_heads_.query_count);
}

Range HeadLayout::get_kv_range(Shard shard) const {
  if (!live_) return partition_units(shard, global_heads_.kv_count, global_heads_.group_size);
  const std::vector<Index> global_ids = get_kv_ids({});
  const std::vector<Index> local_ids = get_kv_ids(shard);
  return Range{0, std::ssize(local_ids)}.shift_by(
      local_ids.empty() ? 0 : std::ranges::find(global_ids, local_ids.front()) - global_ids.begin());
}

std::vector<Index> HeadLayout::get_head_ids(Shard shard, Index group_size) const {
  if (live_) return partition_units(shard, *live_, group_size);
  const Range local_range = partition_units(shard, global_heads_.query_count / group_size, group_size);
  std::vector<Index> ids(local_range.size());
  std::ranges::iota(ids, local_range.begin);
  return ids;
}

Heads HeadLayout::get_local_heads(Shard shard) const {
  Heads heads = global_heads_;
  heads.query_count = static_cast<int>(get_query_range(shard).size());
  heads.kv_count = static_cast<int>(get_kv_range(shard).size());
  if (!live_) {
    heads.group_offset = static_cast<int>(get_query_range(shard).begin % global_heads_.group_size);
  } else if (heads.kv_count > 1 && heads.group_size > 1) {
    constexpr int kMaxUnevenHeadCount = std::numeric_limits<decltype(heads.group_starts)>::digits;
    require(heads.query_count <= kMaxUnevenHeadCount,
            "a rank would own {} query heads in unevenly pruned groups, but the limit is {}; use more ranks",
            heads.query_count, kMaxUnevenHeadCount);
    const std::vector<Index> queries = get_query_ids(shard);
    for (std::size_t i = 0; i < queries.size(); ++i) {
      if (i == 0 || queries[i] / heads.group_size != queries[i - 1] / heads.group_size) heads.group_starts |= 1ULL << i;
    }
  }
  return heads;
}

PagePartition HeadLayout::split_pages(Shard shard) const {
  const Range queries = get_query_range(shard);
  if (queries.empty()) return {.is_split = true};
  const Index first_query = queries.begin - queries.begin % global_heads_.group_size;
  const auto count_classes = [&](Index query) {
    return static_cast<int>((query - first_query) * kPageClassCount / global_heads_.group_size);
  };
  return {true, count_classes(queries.begin), count_classes(queries.end)};
}

bool HeadLayout::replicates_kv_heads(Shard shard) const {
  Index total_count = 0;
  for (shard.rank = 0; shard.rank < shard.size; ++shard.rank) total_count += get_kv_range(shard).size();
  return total_count > get_kv_range({}).size();
}

}  // namespace rankwise
