#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/matrix.hpp"
#include "kernels/ops/kv_cache.hpp"

namespace rankwise::cpu {

inline constexpr Index kPanelRows = 64;
inline constexpr Index kStripRows = 16;
inline constexpr Index kStripCount = kPanelRows / kStripRows;

/// A pointer with a stride, in elements.
template <class T>
struct Strided {
  T* first = nullptr;
  Index stride = 0;
};

/// How a panel stores its elements.
struct PanelElement {
  Index bytes = 1;
  Index columns_per_step = 1;  ///< Adjacent columns that are stored together: bf16 dot products take pairs.

  constexpr Index get_step_bytes() const { return columns_per_step * bytes; }
};

/// The one-byte code of a quantized weight.
inline constexpr PanelElement kCodeElement{1, 1};

constexpr PanelElement get_panel_element(DType type) { return {get_element_size(type), type == DType::bf16 ? 2 : 1}; }

/// The packed right operand of a GEMM: a [row_count, column_count] matrix stored as [panel][step][row in the
/// panel][column in the step], so that one vector holds the same step of consecutive rows. Only the last panel may be
/// shorter.
///
/// With `has_strips`, the layout is [strip][panel][step][row in the strip][column in the step], and the last panel is
/// padded. Consecutive panels then form `kStripCount` long streams, which a core reads faster than one.
struct Panels {
  std::byte* data = nullptr;
  PanelElement element;
  Index row_count = 0;
  Index column_count = 0;
  bool has_strips = false;

  constexpr Index get_padded_column_count() const {
    return column_count + (column_count & (element.columns_per_step - 1));
  }
  constexpr Index get_byte_count() const {
    return (has_strips ? round_up(row_count, kPanelRows) : row_count) * get_padded_column_count() * element.bytes;
  }
  /// Returns the distance in bytes between rows that are `kStripRows` apart in a panel.
  constexpr Index get_strip_stride() const {
    return has_strips ? get_byte_count() / kStripCount : kStripRows * element.get_step_bytes();
  }
  constexpr Index get_panel_count() const { return ceil_div(row_count, kPanelRows); }
  constexpr Range get_panel_rows(Index panel) const {
    return {panel * kPanelRows, std::min(row_count, (panel + 1) * kPanelRows)};
  }

  /// Returns the address of the step of `panel` that starts at `column`.
  constexpr std::byte* get_address(Index panel, Index column) const {
    if (has_strips) return data + (panel * get_padded_column_count() + column) * kStripRows * element.bytes;
    const Range panel_rows = get_panel_rows(panel);
    return data + (panel_rows.begin * get_padded_column_count() + column * panel_rows.size()) * element.bytes;
  }
  /// Returns the offset in bytes of `row` from the address of its panel's step.
  constexpr Index get_row_offset(Index row) const {
    if (!has_strips) return row % kPanelRows * element.get_step_bytes();
    return row % kPanelRows / kStripRows * get_strip_stride() + row % kStripRows * element.get_step_bytes();
  }

  /// These copy elements between the panels and contiguous arrays. Columns cannot be written to strips.
  void write_rows(Strided<const std::byte> source, std::span<const std::int32_t> targets) const;
  void write_rows(const Matrix& source, std::span<const std::int32_t> targets) const {
    write_rows(Strided<const std::byte>{source.get_row(0), source.stride * element.bytes}, targets);
  }
  void write_row(Index row, Range range, const std::byte* source) const;
  void write_column(Range range, Index column, const std::byte* source) const;
  /// The source is [columns, rows].
  void write_transposed(Strided<const std::byte> source) const;
  void write_transposed(const Matrix& source) const {
    write_transposed(Strided<const std::byte>{source.get_row(0), source.stride * element.bytes});
  }
  void read_row(Index row, std::byte* target) const;
};

/// One KV head in one page. Values come first, so that a vector load may read past a short panel of values.
struct CachedHead {
  Panels values;  ///< [value size, tokens]
  Panels keys;    ///< [tokens, key size]

  static constexpr std::byte* get_address(const KvCache& cache, DType type, Index page, Index kv_head) {
    const Index bytes =
        Index{kPageTokens} * (cache.heads.key_size + cache.heads.value_size) * cache.format.get_stored_size(type);
    return static_cast<std::byte*>(cache.data) + cache.get_block_index(page, kv_head) * bytes;
  }

  constexpr CachedHead(std::byte* start, const KvCache& cache, DType type)
      : values{start, cache.format.is_fp8 ? kCodeElement : get_panel_element(type), cache.heads.value_size,
               kPageTokens},
        keys{start + values.get_byte_count(), values.element, kPageTokens, cache.heads.key_size} {}
  constexpr CachedHead(const KvCache& cache, DType type, Index page, Index kv_head)
      : CachedHead(get_address(cache, type, page, kv_head), cache, type) {}
};

static_assert(kPageTokens == kPanelRows, "a page of keys is one panel");

}  // namespace rankwise::cpu
