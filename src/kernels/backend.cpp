#include "kernels/backend.hpp"

namespace rankwise {

std::unique_ptr<Weight> Backend::make_weight(Index row_count, Index column_count, const WeightFormat& format) {
  format.validate(column_count);
  return allocate_weight(row_count, column_count, format);
}

OwnedMatrix Backend::make_matrix(Index row_count, Index column_count, DType type) {
  Matrix view{nullptr, type, row_count, column_count, round_up(column_count, kRowAlignment)};
  Buffer memory = allocate(view.get_byte_count());
  view.data = memory.get();
  return {std::move(memory), view};
}

void Backend::run(const Operation& operation) {
  const auto* const linear = std::get_if<LinearOp>(&operation);
  if (!pending_rows_.empty()) {
    const bool runs_in_parts = linear != nullptr && linear->prologue && linear->prologue->update.data == pending_data_;
    for (const auto& [rows, enqueue_wait] : std::exchange(pending_rows_, {})) {
      enqueue_wait();
      if (runs_in_parts) run(linear->slice_rows(rows));
    }
    if (runs_in_parts) return;
  }
  if (validate_operation(operation, activation_type_)) {
    if (observer_) return observer_->observe_operation(operation, [&] { execute(operation); });
    return execute(operation);
  }
  // A rank with an empty weight shard still updates the residual stream.
  if (linear != nullptr && linear->prologue) run(*linear->prologue);
}

}  // namespace rankwise
