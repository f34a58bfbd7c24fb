#pragma once

#include <cuda.h>

#include "core/matrix.hpp"

namespace rankwise::cuda {

/// A box's row is as wide as the swizzle.
inline constexpr int kBoxColumns = 64;
inline constexpr int kBoxRowBytes = 128;
/// The period of the swizzle, to which a box in shared memory is aligned.
inline constexpr int kSwizzleBytes = 1024;

struct TmaDescriptors {
  CUtensorMap weight;
  CUtensorMap input;
};

/// Returns a TMA descriptor for swizzled [box_rows, kBoxColumns] boxes of a 16-bit matrix, with zeros beyond its edges.
CUtensorMap make_tensor_map(const Matrix& matrix, int box_rows);

inline constexpr int kWideBoxColumns = 512;

/// The same for unswizzled [box_rows, kWideBoxColumns] boxes. A box has at most 256 elements per row, so an element is
/// a pair of columns, and so is a unit of the column coordinate. The matrix has an even number of columns.
CUtensorMap make_wide_tensor_map(const Matrix& matrix, int box_rows);

}  // namespace rankwise::cuda
