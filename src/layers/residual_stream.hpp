#pragma once

#include <array>

#include "layers/linear.hpp"
#include "layers/norm.hpp"

namespace rankwise {

/// The hidden states of one forward pass. A residual addition is deferred to the next norm, and both to the
/// projection that consumes the result, so that a backend can fuse the three. `add` and `normalize` alternate.
class ResidualStream {
 public:
  /// `buffers` are two [row_count, hidden_size] matrices. The state is initially zero.
  ResidualStream(Backend& backend, const std::array<Matrix, 2>& buffers) : backend_(backend), buffers_(buffers) {}

  /// Initializes the state to rows `ids` of `table`.
  void initialize_from(const Weight& table, const Token* ids);
  void add(const Reduced& update);
  /// Adds `norm(update)` to the state.
  void add(const Reduced& update, const NormLayer& norm);
  /// Multiplies the state, including the last update, by the value at `factor`, unless that is null.
  void scale(const float* factor) { scale_ = factor; }
  /// Returns the state as of the last `normalize`, once its prologue has run.
  const Matrix& get_state() const { return state_; }
  /// Returns the normalized state. It overwrites the last update, which is still in the processor's cache.
  LinearInput normalize(const NormLayer& norm);
  /// Keeps only the `row_count` rows in `row_indices`. The next call must be `add`.
  void gather_rows(const std::int32_t* row_indices, Index row_count);

 private:
  /// Makes the first `row_count` rows of the other buffer the state, and returns them.
  Matrix swap_buffers(Index row_count);

  Backend& backend_;
  std::array<Matrix, 2> buffers_;
  Matrix state_;
  Matrix update_;
  const float* update_bias_ = nullptr;
  const float* scale_ = nullptr;
};

}  // namespace rankwise
