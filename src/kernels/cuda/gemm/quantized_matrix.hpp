#pragma once

// The layout of a quantized weight in device memory.
//
// A strip is `kStripRows` rows, and is a sequence of tiles of `kQuantizedTileColumns` columns, so one contiguous copy
// fetches the codes and scales of any range of its columns. A tile is its codes, as [2][chunks][8 rows][16 bytes],
// which WGMMA can read in place, and then its scale slots. A slot has the scales of a range of columns for each row,
// and then their zero points.
//
// Column c of a chunk is field c / 8 of its 16-bit word c % 8. After ldmatrix, one mask therefore extracts a pair of
// adjacent columns in the lane where an MMA's left operand needs them.

#include <cstddef>
#include <cstdint>

#include "kernels/weight.hpp"

namespace rankwise::cuda {

inline constexpr int kStripRows = 16;
inline constexpr int kQuantizedTileColumns = 128;
inline constexpr int kChunkBytes = 16;
inline constexpr int kChunkWords = kChunkBytes / sizeof(std::uint16_t);

/// An element is `decode_weight(code) * (scale * row scale)`. Padding columns are finite, and padding rows undefined.
struct QuantizedMatrix {
  std::byte* data = nullptr;
  /// Optional, and padded to whole strips. An 8-bit weight of one group has these instead of slots.
  float* row_scales = nullptr;
  /// Null if column c uses slot c >> `slot_columns_log2`. Otherwise it has the slot of each column, and all slots
  /// follow the strip's last tile.
  const std::int32_t* column_slots = nullptr;
  /// Both are null unless the columns are stored sorted by group. They map a stored column to the weight's column,
  /// and back.
  const std::int32_t* column_order = nullptr;
  const std::int32_t* stored_columns = nullptr;
  int row_count = 0;
  int column_count = 0;
  int strip_bytes = 0;
  int tile_bytes = 0;
  int slot_count = 0;  ///< In a strip.
  int slot_bytes = 0;
  int slot_columns_log2 = 0;
  WeightEncoding encoding = WeightEncoding::dense;
  ScaleType scale_type = ScaleType::f32;
  bool has_zero_points = false;

  /// Returns true if every tile contains its own scales, as the pipelined kernels require.
  constexpr bool is_streamable() const { return column_slots == nullptr; }
  constexpr int get_strip_count() const { return ceil_div(row_count, kStripRows); }
  constexpr int get_tiles_per_strip() const { return ceil_div(column_count, kQuantizedTileColumns); }
  constexpr int get_chunks_per_tile() const { return get_code_bits(encoding); }
  constexpr int get_tile_code_bytes() const { return get_chunks_per_tile() * kStripRows * kChunkBytes; }

  constexpr std::byte* get_tile(int strip, int tile) const {
    return data + Index{strip} * strip_bytes + Index{tile} * tile_bytes;
  }
  static constexpr int get_chunk_offset(int row, int chunk, int chunks_per_tile) {
    return ((row / 8 * chunks_per_tile + chunk) * 8 + row % 8) * kChunkBytes;
  }
  /// Returns chunk `chunk` of `row` in the tile with index `tile`.
  constexpr std::byte* get_chunk(int row, int tile, int chunk) const {
    return get_tile(row / kStripRows, tile) + get_chunk_offset(row % kStripRows, chunk, get_chunks_per_tile());
  }
  constexpr std::byte* get_slot(int strip, int slot) const {
    if (!is_streamable()) return get_tile(strip, get_tiles_per_strip()) + Index{slot} * slot_bytes;
    const int column = slot << slot_columns_log2;
    return get_tile(strip, column / kQuantizedTileColumns) + get_slot_offset(column % kQuantizedTileColumns);
  }
  /// Returns the offset in a tile of the slot of its column `column`.
  constexpr int get_slot_offset(int column) const {
    return get_tile_code_bytes() + (column >> slot_columns_log2) * slot_bytes;
  }
  /// Returns the offset of the zero points in a slot.
  constexpr int get_zero_point_offset() const { return slot_bytes - kStripRows; }
  /// Returns the index of `row` in a slot. The two rows of an MMA lane, r and r + 8, are adjacent.
  static constexpr int get_index_in_slot(int row) { return row % 8 * 2 + row / 8 % 2; }
};

/// Rows in the order of the host, before they are scattered to their strips. Each record is a `Header`, the row's
/// chunks, the scale of each slot, and the zero point of each slot.
struct RowRecords {
  struct alignas(kChunkBytes) Header {
    std::int32_t target_row;
    float row_scale;
  };

  explicit constexpr RowRecords(const QuantizedMatrix& matrix)
      : chunk_count(matrix.get_tiles_per_strip() * matrix.get_chunks_per_tile()),
        scale_offset(static_cast<int>(sizeof(Header)) + chunk_count * kChunkBytes),
        zero_point_offset(scale_offset + matrix.slot_count * static_cast<int>(get_scale_size(matrix.scale_type))),
        record_bytes(round_up(zero_point_offset + (matrix.has_zero_points ? matrix.slot_count : 0), kChunkBytes)) {}

  constexpr std::byte* get_record(Index index) const { return data + index * record_bytes; }

  int chunk_count;
  int scale_offset;
  int zero_point_offset;
  int record_bytes;
  std::byte* data = nullptr;
  Index count = 0;
};

}  // namespace rankwise::cuda
