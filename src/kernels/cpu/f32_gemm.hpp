#pragma once

#include <algorithm>

#include "kernels/cpu/simd.hpp"

namespace rankwise::cpu {

/// output = left right, or with `accumulate`, output += left right, on one thread. `f32` holds the f32 kernels, whose
/// panels are row-major [depth, rows] matrices. `right` and `output` are padded.
inline void multiply_f32(const Simd& f32, const Matrix& left, const Matrix& right, const Matrix& output,
                         bool accumulate) {
  for (Index column = 0; column < output.column_count; column += kPanelRows) {
    float* const sums = output.get_row<float>(0) + column;
    f32.multiply({.row_count = left.row_count,
                  .column_count = std::min(kPanelRows, output.column_count - column),
                  .depth = left.column_count,
                  .left = {left.data, left.stride},
                  .right = {right.get_row<float>(0) + column, right.stride},
                  .start = {accumulate ? sums : nullptr, accumulate ? output.stride : 0},
                  .output = {sums, output.stride},
                  .prefetch_address = right.get_row(0)});
  }
}

}  // namespace rankwise::cpu
