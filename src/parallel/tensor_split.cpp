#include "parallel/tensor_split.hpp"

#include <algorithm>
#include <cmath>
#include <mutex>
#include <set>

#include "core/error.hpp"

namespace rankwise {

TensorSplit::TensorSplit(std::span<const double> shares) {
  std::vector<Index> cumulative_shares{0};
  for (const double share : shares) {
    require(share >= kMinShare && share <= kMaxShare, "each share of --tensor-split must be from {} to {}, got {}",
            kMinShare, kMaxShare, share);
    cumulative_shares.push_back(cumulative_shares.back() + std::llround(share / kMinShare));
  }
  static std::mutex mutex;
  static std::set<std::vector<Index>> interned;
  const std::scoped_lock lock(mutex);
  cumulative_shares_ = &*interned.insert(std::move(cumulative_shares)).first;
}

TensorSplit TensorSplit::from_memory(std::span<const Index> byte_counts) {
  constexpr double kStepCount = 16;
  const auto max_bytes = static_cast<double>(std::max<Index>(1, std::ranges::max(byte_counts)));
  std::vector<double> shares;
  for (const Index bytes : byte_counts) {
    shares.push_back(std::max(1.0, std::round(kStepCount * static_cast<double>(bytes) / max_bytes)));
  }
  return std::ranges::min(shares) == std::ranges::max(shares) ? TensorSplit() : TensorSplit(shares);
}

void TensorSplit::require_size(int tp_size) const {
  if (is_default()) return;
  const Index share_count = std::ssize(*cumulative_shares_) - 1;
  require(share_count == tp_size, "--tensor-split has {0} share(s), but the tensor-parallel size is {1}; pass --tp {0}",
          share_count, tp_size);
}

Range TensorSplit::partition(Index item_count, int rank, int tp_size) const {
  if (is_default()) return partition_evenly(item_count, rank, tp_size);
  const std::vector<Index>& shares = *cumulative_shares_;
  return {item_count * shares.at(rank) / shares.back(), item_count * shares.at(rank + 1) / shares.back()};
}

}  // namespace rankwise
