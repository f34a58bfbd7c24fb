#pragma once

// What the kernels of Gated DeltaNet share. An operation runs the convolution, then a recurrence for each sequence,
// and then the gated norm, which also updates the history.

#include "kernels/cuda/common/device.cuh"

namespace rankwise::cuda {

/// The chunked recurrence updates the state once for every aligned run of this many positions.
inline constexpr int kDeltaChunkRows = 32;
/// The only key size that it supports.
inline constexpr int kChunkedKeySize = 128;
/// It takes only sequences of at least this many rows.
inline constexpr int kMinChunkedRows = 17;

struct DeltaGate {
  float beta;
  float log_decay;
};

struct DeltaNetParams {
  GatedDeltaNetOp op;
  /// [q|k|v] in `DeltaNetShape::get_padded_channels`. The step's rows are followed by `max_draft_length` rows for each
  /// sequence, which hold the tokens that it replays.
  Matrix features;
  DeltaGate* gates = nullptr;   ///< [rows of `features`, value heads]
  std::byte* chunks = nullptr;  ///< The chunked recurrence's workspace; null if it is not launched.

  __device__ int get_feature_row(const SequenceRows& sequence, int sequence_index, int position) const {
    const int row = position - sequence.get_position(0);
    if (row >= sequence.first_row) return row;
    return static_cast<int>(op.inputs.row_count) + sequence_index * op.states.max_draft_length + sequence.first_row -
           row - 1;
  }

  /// Returns true if the chunked recurrence computes `sequence`. It replays nothing, and stores states only at the ends
  /// of chunks.
  __device__ bool is_chunked(const SequenceRows& sequence) const {
    if (chunks == nullptr || sequence.row_count < kMinChunkedRows) return false;
    const StateTable table = op.get_table(sequence);
    const int first_position = sequence.get_position(sequence.first_row);
    for (int index = 0; index < table.get_target_count(); ++index) {
      const int length = table.get_target(index).length;
      if (length <= first_position || (length % kDeltaChunkRows != 0 && length != sequence.length)) return false;
    }
    return table.get_source().length == first_position;
  }
};

// recurrent_delta_rule.cu
void launch_recurrent_delta_rule(CudaStream& stream, const DeltaNetParams& params);

// chunked_delta_rule.cu
/// Returns the size of `DeltaNetParams::chunks`, or zero if no sequence of `op` can be chunked.
Index get_delta_chunk_bytes(const GatedDeltaNetOp& op);
void launch_chunked_delta_rule(CudaStream& stream, const DeltaNetParams& params);

}  // namespace rankwise::cuda
