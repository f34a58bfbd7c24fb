#include "layers/workspace.hpp"

#include <algorithm>

namespace rankwise {

BufferId WorkspaceLayout::reserve_buffer(std::string_view name, SizeFunction get_byte_count) {
  auto reservation = std::ranges::find(reservations_, name, &Reservation::name);
  if (reservation == reservations_.end()) reservation = reservations_.insert(reservation, {std::string(name)});
  reservation->sizes.push_back(std::move(get_byte_count));
  return static_cast<BufferId>(reservation - reservations_.begin());
}

ScratchMatrix WorkspaceLayout::reserve_matrix(std::string_view name, Index column_count, std::optional<DType> type) {
  return reserve_rows(name, &WorkspaceLimits::row_count, column_count, type);
}

ScratchMatrix WorkspaceLayout::reserve_output_matrix(std::string_view name, Index column_count,
                                                     std::optional<DType> type) {
  return reserve_rows(name, &WorkspaceLimits::output_count, column_count, type);
}

ScratchMatrix WorkspaceLayout::reserve_rows(std::string_view name, Index WorkspaceLimits::* row_count,
                                            Index column_count, std::optional<DType> type) {
  ScratchMatrix matrix{.type = type.value_or(activation_type_), .column_count = column_count};
  matrix.buffer = reserve_buffer(name, [matrix, row_count](const WorkspaceLimits& limits) {
    return matrix.make_view(nullptr, limits.*row_count).get_byte_count();
  });
  return matrix;
}

Workspace::Workspace(const Rank& rank, const WorkspaceLayout& layout, const WorkspaceLimits& limits)
    : limits_(limits), partial_buffer_(rank, limits.row_count, layout.hidden_size_) {
  for (const auto& [name, sizes] : layout.reservations_) {
    Index byte_count = 0;
    for (const auto& get_byte_count : sizes) byte_count = std::max(byte_count, get_byte_count(limits));
    buffers_.push_back(rank.backend->allocate(byte_count));
  }
}

}  // namespace rankwise
