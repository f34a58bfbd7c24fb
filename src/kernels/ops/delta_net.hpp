#pragma once

// The gated delta rule. See operations.hpp for the common contract.

#include "kernels/ops/recurrent_state.hpp"

namespace rankwise {

inline constexpr int kStateTileColumns = 16;
inline constexpr int kMaxDeltaNetHeadSize = 256;
inline constexpr float kL2NormEpsilon = 1e-6F;

/// One rank's part of a Gated DeltaNet layer, and the layout of its state.
///
/// Each value head has an f32 [key size, value size] matrix, zero-padded to multiples of `kStateTileColumns`, in tiles
/// of that many columns. The remaining tiles hold the history: a ring buffer of f32 [Q|K|V|B|A] input rows.
struct DeltaNetShape {
  /// A value head reads its group's key head as a query head reads its KV head, so `query_count` counts the value
  /// heads and `kv_count` the key heads. Q and K both have one head for each key head.
  Heads heads;
  int kernel_size = 1;  ///< Of the causal convolution.

  /// Returns the number of heads in [Q|K|V].
  constexpr int get_convolved_head_count() const { return 2 * heads.kv_count + heads.query_count; }
  constexpr int get_channel_count() const { return static_cast<int>(get_channels(get_convolved_head_count()).begin); }
  /// Returns the columns of one head of [Q|K|V].
  constexpr Range get_channels(int head) const { return get_head_columns(head, heads.key_size, heads.value_size); }
  /// The same if every head is padded to a multiple of `kStateTileColumns`.
  constexpr Range get_padded_channels(int head) const {
    return get_head_columns(head, get_tile_row_count(), get_tiles_per_head() * kStateTileColumns);
  }
  constexpr int get_padded_channel_count() const {
    return static_cast<int>(get_padded_channels(get_convolved_head_count()).begin);
  }

  constexpr int get_tile_row_count() const { return round_up(heads.key_size, kStateTileColumns); }
  constexpr int get_tile_size() const { return get_tile_row_count() * kStateTileColumns; }
  constexpr int get_tiles_per_head() const { return ceil_div(heads.value_size, kStateTileColumns); }
  constexpr int get_history_width() const { return get_channel_count() + 2 * heads.query_count; }
  constexpr int get_history_length(int max_draft_length) const { return kernel_size - 1 + max_draft_length; }
  constexpr int get_tile_count(int max_draft_length) const {
    return heads.query_count * get_tiles_per_head() +
           ceil_div(get_history_length(max_draft_length) * get_history_width(), get_tile_size());
  }

 private:
  constexpr Range get_head_columns(int head, Index key_size, Index value_size) const {
    const int value_head = head - 2 * heads.kv_count;
    if (value_head < 0) return Range{0, key_size}.shift_by(head * key_size);
    return Range{0, value_size}.shift_by(2 * key_size * heads.kv_count + value_head * value_size);
  }
};

/// For each token, with [q|k|v] = silu(causal depthwise convolution of [Q|K|V]), and for each value head:
///
///     q = l2norm(q) / sqrt(key size);  k = l2norm(k);  S *= exp(-decay_rate * softplus(A + decay_bias))
///     S += kᵀ sigmoid(B) (v - k S);    output = rms_norm(q S) * silu(Z)
///
/// q, k, v and q S may be rounded to the activation type, and so may a copy of S in a backend that is not exact.
/// `batch.pages` holds a `StateTable` for each sequence. The outputs of padding rows are left unchanged.
struct GatedDeltaNetOp {
  Matrix inputs;  ///< [rows, Q|K|V|Z]
  Matrix gates;   ///< f32 [rows, B|A], with one column for each value head in each.
  DeltaNetShape shape;
  const float* convolution = nullptr;  ///< [kernel_size, channels]; the last row multiplies the token itself.
  const float* decay_rates = nullptr;  ///< For each value head, as is the next.
  const float* decay_biases = nullptr;
  const float* norm_weight = nullptr;  ///< [value size]
  float epsilon = 0;
  StateCache states;
  Batch batch;
  Matrix output;  ///< [rows, value heads * value size]

  constexpr StateTable get_table(const SequenceRows& sequence) const { return states.get_table(batch, sequence); }
  /// Returns the index of one of the history's values, counted from the start of its first tile.
  constexpr int get_history_index(int position, int column) const {
    return position % shape.get_history_length(states.max_draft_length) * shape.get_history_width() + column;
  }
  constexpr float* get_history(const StatePages& state, int position, int column) const {
    const int index = get_history_index(position, column);
    const int first_tile = shape.heads.query_count * shape.get_tiles_per_head();
    return states.get_tile(state, first_tile + index / shape.get_tile_size()) + index % shape.get_tile_size();
  }
  /// Returns the positions whose inputs target `index` of `sequence` retains.
  constexpr Range get_retained_positions(const SequenceRows& sequence, int index) const {
    const StateTable table = get_table(sequence);
    const int length = table.get_target(index).length;
    return {std::max(0, length + 1 - shape.kernel_size),
            index + 1 == table.get_target_count() ? sequence.length : length};
  }
};

}  // namespace rankwise
