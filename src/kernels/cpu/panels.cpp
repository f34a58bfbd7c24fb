#include "kernels/cpu/panels.hpp"

#include <array>
#include <cstring>

namespace rankwise::cpu {
namespace {

template <Index kBytes>
void copy_items(Strided<std::byte> target, Strided<const std::byte> source, Index count) {
#pragma GCC unroll 8
  for (Index i = 0; i < count; ++i) {
    std::memcpy(target.first + i * target.stride, source.first + i * source.stride, kBytes);
  }
}

void copy_items(Strided<std::byte> target, Strided<const std::byte> source, Index count, Index bytes) {
  if (bytes == 4) return copy_items<4>(target, source, count);
  if (bytes == 2) return copy_items<2>(target, source, count);
  copy_items<1>(target, source, count);
}

/// Returns the addresses of the steps of `row`, starting at `column`.
Strided<std::byte> get_row_steps(const Panels& panels, Index row, Index column) {
  const Index panel = row / kPanelRows;
  const Index step_rows = panels.has_strips ? kStripRows : panels.get_panel_rows(panel).size();
  return {panels.get_address(panel, column) + panels.get_row_offset(row), step_rows * panels.element.get_step_bytes()};
}

/// Copies the complete steps, and then the half step that remains if `columns` is odd.
void copy_steps(Strided<std::byte> target, Strided<const std::byte> source, Index columns, PanelElement element) {
  const Index step_count = columns / element.columns_per_step;
  copy_items(target, source, step_count, element.get_step_bytes());
  if (step_count * element.columns_per_step < columns) {
    std::memcpy(target.first + step_count * target.stride, source.first + step_count * source.stride, element.bytes);
  }
}

}  // namespace

void Panels::write_rows(Strided<const std::byte> source, std::span<const std::int32_t> targets) const {
  // A tiled transposition, which writes complete cache lines when `targets` are consecutive.
  constexpr Index kTransposeTile = 16;
  const Index bytes = element.get_step_bytes();
  const Index step_count = column_count / element.columns_per_step / kTransposeTile * kTransposeTile;
  const Range remainder{step_count * element.columns_per_step, column_count};
  for (Index first = 0; first < std::ssize(targets); first += kTransposeTile) {
    const Index count = std::min(kTransposeTile, std::ssize(targets) - first);
    std::array<Strided<std::byte>, kTransposeTile> target_rows;
    std::array<const std::byte*, kTransposeTile> source_rows{};
    for (Index i = 0; i < count; ++i) {
      target_rows[i] = get_row_steps(*this, targets[first + i], 0);
      source_rows[i] = source.first + (first + i) * source.stride;
      write_row(targets[first + i], remainder, source_rows[i] + step_count * bytes);
    }
    for (Index step = 0; step < step_count; step += kTransposeTile) {
      for (Index i = 0; i < count; ++i) {
        std::byte* target = target_rows[i].first + step * target_rows[i].stride;
        __builtin_prefetch(target + (2 * kTransposeTile + i) * target_rows[i].stride, 1);
        copy_items({target, target_rows[i].stride}, {source_rows[i] + step * bytes, bytes}, kTransposeTile, bytes);
      }
    }
  }
}

void Panels::write_row(Index row, Range range, const std::byte* source) const {
  copy_steps(get_row_steps(*this, row, range.begin), {source, element.get_step_bytes()}, range.size(), element);
}

void Panels::write_column(Range range, Index column, const std::byte* source) const {
  const Index step_offset = column % element.columns_per_step;
  for (Index panel = range.begin / kPanelRows; panel * kPanelRows < range.end; ++panel) {
    const Range part = get_panel_rows(panel).intersect(range);
    std::byte* first = get_row_steps(*this, part.begin, column - step_offset).first + step_offset * element.bytes;
    copy_items({first, element.get_step_bytes()}, {source + (part.begin - range.begin) * element.bytes, element.bytes},
               part.size(), element.bytes);
  }
}

void Panels::write_transposed(Strided<const std::byte> source) const {
  for (Index panel = 0; panel < get_panel_count(); ++panel) {
    const Range rows = get_panel_rows(panel);
    for (Index column = 0; column < column_count; column += element.columns_per_step) {
      const std::byte* const values = source.first + column * source.stride + rows.begin * element.bytes;
      if (element.columns_per_step == 1) {
        std::memcpy(get_address(panel, column), values, rows.size() * element.bytes);
        continue;
      }
      auto* const pairs = reinterpret_cast<std::uint16_t*>(get_address(panel, column));
      const auto* const first = reinterpret_cast<const std::uint16_t*>(values);
      const auto* const second = reinterpret_cast<const std::uint16_t*>(values + source.stride);
      for (Index row = 0; row < rows.size(); ++row) {
        pairs[2 * row] = first[row];
        pairs[2 * row + 1] = second[row];
      }
    }
  }
}

void Panels::read_row(Index row, std::byte* target) const {
  const auto [first, stride] = get_row_steps(*this, row, 0);
  copy_steps({target, element.get_step_bytes()}, {first, stride}, column_count, element);
}

}  // namespace rankwise::cpu
