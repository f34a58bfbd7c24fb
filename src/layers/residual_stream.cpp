#include "layers/residual_stream.hpp"

#include <utility>

namespace rankwise {

void ResidualStream::initialize_from(const Weight& table, const Token* ids) {
  backend_.run(EmbedOp{.table = &table, .ids = ids, .output = swap_buffers(buffers_[0].row_count)});
}

void ResidualStream::add(const Reduced& update) {
  update_ = update.get_values();
  update_bias_ = update.get_bias();
}

void ResidualStream::add(const Reduced& update, const NormLayer& norm) {
  add(update);
  if (norm.get_norm().kind == NormKind::none) return;
  const Matrix unused_sum = buffers_[1].slice_first_rows(update_.row_count);
  backend_.run(AddNormOp{{}, update_, std::exchange(update_bias_, nullptr), unused_sum, norm.get_norm(), update_});
}

LinearInput ResidualStream::normalize(const NormLayer& norm) {
  const Matrix residual = state_;
  return {update_, AddNormOp{residual, update_, update_bias_, swap_buffers(update_.row_count), norm.get_norm(), update_,
                             std::exchange(scale_, nullptr)}};
}

void ResidualStream::gather_rows(const std::int32_t* row_indices, Index row_count) {
  const Matrix previous_state = state_;
  backend_.run(GatherOp{previous_state, row_indices, swap_buffers(row_count)});
}

Matrix ResidualStream::swap_buffers(Index row_count) {
  std::swap(buffers_[0], buffers_[1]);
  return state_ = buffers_[0].slice_first_rows(row_count);
}

}  // namespace rankwise
