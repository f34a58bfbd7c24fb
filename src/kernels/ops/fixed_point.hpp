#pragma once

// Order-independent sums for --exact. The model divides the K dimension of each row-parallel GEMM into reduction
// blocks, such as one head. A block is summed in f32, in an order that depends only on its size, and the blocks' sums
// are added in 64-bit fixed point.

#include <cstdint>

#include "core/range.hpp"

namespace rankwise {

/// A block's sum is multiplied by this, and rounded toward zero.
inline constexpr float kFixedPointScale = 0x1p30F;
/// A block's sum overflows if it is NaN, or if its magnitude is at least this.
inline constexpr float kFixedPointBound = 0x1p22F;
/// The maximum block count over all ranks. This many sums below `kFixedPointBound` fit in 64 bits.
inline constexpr Index kMaxReductionBlocks = 2048;

/// The partition of a GEMM's input columns into reduction blocks. Sizes are even, and the last block may be shorter.
struct ReductionBlocks {
  Index size = 0;
  Index boundary_column = 0;  ///< A block ends at this column, and later blocks have `second_size`.
  Index second_size = 0;

  constexpr Range get_block_at(Index column, Index column_count) const {
    return {column, std::min(column + (column < boundary_column ? size : second_size),
                             column < boundary_column ? boundary_column : column_count)};
  }
};

/// A matrix of fixed-point sums. A row holds its sums, zero padding to a multiple of `kGroupSize`, and then one flag
/// for each group of columns, which is positive if a sum of the group overflowed. Ranks add these matrices elementwise.
struct FixedPointSums {
  static constexpr Index kGroupSize = 64;

  std::int64_t* data = nullptr;
  Index row_count = 0;
  Index column_count = 0;

  constexpr Index get_group_count() const { return ceil_div(column_count, kGroupSize); }
  constexpr Index get_stride() const { return get_group_count() * (kGroupSize + 1); }
  constexpr Index get_word_count() const { return row_count * get_stride(); }
  constexpr FixedPointSums slice_rows(Range rows) const { return {get_row(rows.begin), rows.size(), column_count}; }
  constexpr std::int64_t* get_row(Index index) const { return data + index * get_stride(); }
  constexpr std::int64_t* get_overflow_flags(Index index) const {
    return get_row(index) + get_group_count() * kGroupSize;
  }
};

}  // namespace rankwise
