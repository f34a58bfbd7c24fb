#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "parallel/rank.hpp"

namespace rankwise {

/// The largest step that a workspace serves.
struct WorkspaceLimits {
  Index row_count = 0;
  Index output_count = 0;  ///< The number of rows that need logits.
  Index sequence_length = 0;
};

enum class BufferId : std::uint16_t {};

/// A reserved matrix, whose memory and row count `Workspace::get_matrix` supplies.
struct ScratchMatrix {
  BufferId buffer{};
  DType type = DType::f32;
  Index column_count = 0;

  Matrix make_view(void* data, Index row_count) const {
    return {data, type, row_count, column_count, round_up(column_count, kRowAlignment)};
  }
};

/// The buffers that a model's layers reserve while they are constructed. Reservations with equal names share one
/// buffer, which is as large as the largest of them, so a workspace does not grow with the number of layers.
class WorkspaceLayout {
 public:
  using SizeFunction = std::function<Index(const WorkspaceLimits&)>;

  WorkspaceLayout(DType activation_type, Index hidden_size)
      : activation_type_(activation_type), hidden_size_(hidden_size) {}

  Index get_hidden_size() const { return hidden_size_; }

  BufferId reserve_buffer(std::string_view name, SizeFunction get_byte_count);
  /// Reserves a matrix with one row for each row of a step. `type` defaults to the activation type.
  ScratchMatrix reserve_matrix(std::string_view name, Index column_count, std::optional<DType> type = std::nullopt);
  /// Reserves a matrix with one row for each row that needs logits.
  ScratchMatrix reserve_output_matrix(std::string_view name, Index column_count,
                                      std::optional<DType> type = std::nullopt);

 private:
  friend class Workspace;

  struct Reservation {
    std::string name;
    std::vector<SizeFunction> sizes;
  };

  ScratchMatrix reserve_rows(std::string_view name, Index WorkspaceLimits::* row_count, Index column_count,
                             std::optional<DType> type);

  DType activation_type_;
  Index hidden_size_;
  std::vector<Reservation> reservations_;  ///< Indexed by `BufferId`.
};

/// The device memory that a forward pass writes, apart from the KV cache.
class Workspace {
 public:
  Workspace(const Rank& rank, const WorkspaceLayout& layout, const WorkspaceLimits& limits);

  const WorkspaceLimits& get_limits() const { return limits_; }
  /// Returns the buffer for every layer's `Partial`.
  const PartialBuffer& get_partial_buffer() const { return partial_buffer_; }

  template <class T>
  T* get_array(BufferId id) const {
    return get_data<T>(buffers_[std::to_underlying(id)]);
  }
  Matrix get_matrix(const ScratchMatrix& matrix, Index row_count) const {
    return matrix.make_view(get_array<std::byte>(matrix.buffer), row_count);
  }

 private:
  WorkspaceLimits limits_;
  PartialBuffer partial_buffer_;
  std::vector<Buffer> buffers_;
};

}  // namespace rankwise
