#pragma once

#include <span>
#include <vector>

#include "core/range.hpp"

namespace rankwise {

/// Each rank's relative share of the heads, the MLP blocks and the vocabulary. It is a trivially copyable handle to an
/// interned list. By default, any number of ranks have equal shares.
class TensorSplit {
 public:
  static constexpr double kMinShare = 0.001;
  static constexpr double kMaxShare = 1000;

  TensorSplit() = default;
  /// Shares are rounded to multiples of `kMinShare`. Throws if one is outside [kMinShare, kMaxShare].
  explicit TensorSplit(std::span<const double> shares);
  /// Returns shares in proportion to each rank's `byte_counts`, rounded so that similar devices get equal ones.
  static TensorSplit from_memory(std::span<const Index> byte_counts);

  bool is_default() const { return cumulative_shares_ == nullptr; }
  /// Throws unless it is the default or has `tp_size` shares.
  void require_size(int tp_size) const;
  /// Returns the contiguous range of `item_count` items that `rank` owns.
  Range partition(Index item_count, int rank, int tp_size) const;

 private:
  const std::vector<Index>* cumulative_shares_ = nullptr;  ///< Starts with 0, and ends with the total.
};

}  // namespace rankwise
