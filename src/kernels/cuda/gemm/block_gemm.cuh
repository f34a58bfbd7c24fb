#pragma once

// A block-wide GEMM without a pipeline, whose operands may be in any memory. Each sum is one chain from the first term
// to the last, so it depends only on its two vectors. In 16 bits, tensor cores take 16 terms at a time.

#include "kernels/cuda/common/mma_layout.cuh"

namespace rankwise::cuda {

/// Contiguous values, aligned to a pair.
template <class Stored>
struct RowVector {
  const Stored* data;

  __device__ Floats<2> load_pair(int index, int depth) const { return load<2>(data + index, depth - index); }
  template <class T>
  __device__ std::uint32_t load_word(int index, int depth) const {
    if constexpr (std::is_same_v<T, Stored>) {
      if (index + 1 < depth) return load_packed<2>(data + index).words[0];
    }
    const Floats<2> pair_values = load_pair(index, depth);
    return pack_pair<T>(pair_values.values[0], pair_values.values[1]);
  }
};

/// Values `stride` apart.
template <class Stored>
struct ColumnVector {
  const Stored* data;
  int stride;

  __device__ Floats<2> load_pair(int index, int depth) const {
    const auto value = [&](int i) { return i < depth ? static_cast<float>(data[i * stride]) : 0; };
    return {{value(index), value(index + 1)}};
  }
  template <class T>
  __device__ std::uint32_t load_word(int index, int depth) const {
    const Floats<2> pair_values = load_pair(index, depth);
    return pack_pair<T>(pair_values.values[0], pair_values.values[1]);
  }
};

/// These return the function from an index to a vector that `multiply_in_block` takes.
template <class Stored>
__device__ auto make_row_accessor(const Stored* first, Index stride) {
  return [=](int row) { return RowVector<Stored>{first + row * stride}; };
}

template <class Stored>
__device__ auto make_column_accessor(const Stored* first, int stride) {
  return [=](int column) { return ColumnVector<Stored>{first + column, stride}; };
}

/// A warp accumulates a [16, 8 kTiles] tile, in the layout of mma_layout.cuh.
template <class T, int kTiles, class Left, class Right>
__device__ void multiply_in_warp(float (&sums)[4 * kTiles], int depth, const Left& left, const Right& right) {
  const int lane_row = get_lane_index() / 4;
  const int lane_offset = get_lane_index() % 4 * 2;
  const auto upper = left(lane_row);
  const auto lower = left(lane_row + 8);
  if constexpr (std::is_same_v<T, float>) {
#pragma unroll 4
    for (int index = 0; index < depth; index += 2) {
      const Floats<2> a[2] = {upper.load_pair(index, depth), lower.load_pair(index, depth)};
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) {
        const Floats<2> b = right(i / 4 * 8 + lane_offset + i % 2).load_pair(index, depth);
        sums[i] = fmaf(a[i / 2 % 2].values[1], b.values[1], fmaf(a[i / 2 % 2].values[0], b.values[0], sums[i]));
      }
    }
  } else {
    const auto multiply = [&](int first, int end) {
      const auto word = [&](const auto& from, int half) {
        return from.template load_word<T>(first + 8 * half + lane_offset, end);
      };
      const Fragment a{{word(upper, 0), word(lower, 0), word(upper, 1), word(lower, 1)}};
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const auto b = right(8 * tile + lane_row);
        multiply_add<T>(&sums[4 * tile], a, word(b, 0), word(b, 1));
      }
    };
    int first = 0;
#pragma unroll 4
    for (; first + 16 <= depth; first += 16) multiply(first, first + 16);
    if (first < depth) multiply(first, depth);
  }
}

/// Calls `emit(i, j, sum)` for i < `rows` and j < `columns`, with the dot product of the first `depth` values of
/// `left(i)` and `right(j)`, rounded to T. A thread gets the same (i, j) in every call of one shape.
template <class T, int kTiles, class Left, class Right, class Emit>
__device__ void multiply_in_block(int rows, int columns, int depth, const Left& left, const Right& right,
                                  const Emit& emit) {
  const int column_tile_count = ceil_div(columns, 8 * kTiles);
  for (int task = get_warp_index(); task < ceil_div(rows, 16) * column_tile_count;
       task += static_cast<int>(blockDim.x) / kWarpSize) {
    const int first_row = task / column_tile_count * 16;
    const int first_column = task % column_tile_count * 8 * kTiles;
    float sums[4 * kTiles] = {};
    // Indices past the end are clamped.
    multiply_in_warp<T, kTiles>(
        sums, depth, [&](int i) { return left(min(first_row + i, rows - 1)); },
        [&](int j) { return right(min(first_column + j, columns - 1)); });
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      const int row = first_row + get_accumulator_row(i);
      const int column = first_column + get_accumulator_column(i);
      if (row < rows && column < columns) emit(row, column, sums[i]);
    }
  }
}

inline constexpr int kSimpleGemmThreads = 128;
inline constexpr int kSimpleGemmTileColumns = 64;
inline constexpr int kSimpleGemmTileRows = 32;

/// Returns the grid for `multiply_tile`. The z dimension is the caller's.
inline Grid get_simple_gemm_grid(const Matrix& input, const Matrix& weight, Index planes) {
  return {
      dim3(ceil_div(input.row_count, kSimpleGemmTileRows), ceil_div(weight.row_count, kSimpleGemmTileColumns), planes),
      kSimpleGemmThreads};
}

/// Calls `emit(row, column, sum)` for this block's tile of input weightᵀ.
template <class T, class Emit>
__device__ void multiply_tile(const Matrix& input, const Matrix& weight, const Emit& emit) {
  const int row = static_cast<int>(blockIdx.x) * kSimpleGemmTileRows;
  const int column = static_cast<int>(blockIdx.y) * kSimpleGemmTileColumns;
  multiply_in_block<T, kSimpleGemmTileRows / 8>(
      min(kSimpleGemmTileColumns, static_cast<int>(weight.row_count) - column),
      min(kSimpleGemmTileRows, static_cast<int>(input.row_count) - row), static_cast<int>(input.column_count),
      make_row_accessor(weight.get_row<T>(column), weight.stride),
      make_row_accessor(input.get_row<T>(row), input.stride),
      [&](int i, int j, float sum) { emit(row + j, column + i, sum); });
}

}  // namespace rankwise::cuda
