#pragma once

#include <optional>
#include <span>
#include <vector>

#include "core/range.hpp"
#include "kernels/ops/kv_cache.hpp"
#include "parallel/tensor_split.hpp"

namespace rankwise {

inline constexpr int kMaxHeadDim = 4096;

/// Rank `rank` of a tensor-parallel group of `size`.
struct Shard {
  int rank = 0;
  int size = 1;
  TensorSplit split;
};

/// The partition rule. Each of `units` serves `group_size` consecutive items. The items are partitioned in
/// order, in proportion to `shard.split`, and a rank owns the units that its items need. KV heads are units whose items
/// are query heads; everything else has `group_size` 1.
inline Range partition_units(Shard shard, Index units, Index group_size = 1) {
  const Range items = shard.split.partition(units * group_size, shard.rank, shard.size);
  const Index first = items.begin / group_size;
  return {first, items.empty() ? first : (items.end - 1) / group_size + 1};
}

/// Applies the partition rule to the `live` items only, which are sorted. Returns the rank's unit indices.
std::vector<Index> partition_units(Shard shard, std::span<const Index> live, Index group_size);

/// A layer's global attention heads, and their partition among ranks.
class HeadLayout {
 public:
  /// Throws unless `query_count` is a multiple of `kv_count`.
  HeadLayout(int query_count, int kv_count, int key_size, int value_size);

  /// Returns the heads as stored in the checkpoint, including pruned ones.
  const Heads& get_global_heads() const { return global_heads_; }
  /// Prunes all query heads but `query_heads`, which are sorted, and every KV head that none of them reads.
  void retain_query_heads(std::vector<Index> query_heads) { live_ = std::move(query_heads); }

  /// Return a rank's heads, as indices among the heads that are not pruned.
  Range get_query_range(Shard shard) const;
  Range get_kv_range(Shard shard) const;
  /// Return a rank's heads, as indices in the checkpoint.
  std::vector<Index> get_query_ids(Shard shard) const { return get_head_ids(shard, 1); }
  std::vector<Index> get_kv_ids(Shard shard) const { return get_head_ids(shard, global_heads_.group_size); }
  Heads get_local_heads(Shard shard) const;
  /// Returns true if two ranks of `shard`'s group own the same KV head.
  bool replicates_kv_heads(Shard shard) const;
  /// Divides each KV head's page classes among its ranks, in proportion to their query heads. No head may be pruned.
  PagePartition split_pages(Shard shard) const;
  bool has_pruned_heads() const { return live_ && std::ssize(*live_) < global_heads_.query_count; }

 private:
  std::vector<Index> get_head_ids(Shard shard, Index group_size) const;

  Heads global_heads_;
  std::optional<std::vector<Index>> live_;
};

}  // namespace rankwise
