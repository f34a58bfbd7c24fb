#pragma once

// The chunks of the chunked gated delta rule. With S the state before a chunk, γ the decay from S to each token, and
// D the lower triangular decay between tokens:
//
//     U = (I + diag(β) strict_lower(D ∘ K Kᵀ))⁻¹ diag(β) (V - γ K S)
//     output = γ Q S + (D ∘ Q Kᵀ) U;    S = γ_last S + Kᵀ (D_last U)
//
// One kernel computes the factors that do not depend on S, for all chunks in parallel. A second scans the chunks.

#include "kernels/cuda/common/mma_layout.cuh"
#include "kernels/cuda/delta_net/delta_net.cuh"

namespace rankwise::cuda {

/// Rows in shared memory are padded by this many 16-bit elements, so that ldmatrix has no bank conflicts.
inline constexpr int kDeltaRowPadding = 8;

/// One chunk's factors for one value head. A position outside the step has zero β and no decay.
template <class T>
struct alignas(16) ChunkFactors {
  T solution[kDeltaChunkRows][kDeltaChunkRows + kDeltaRowPadding];  ///< The factor of V - γ K S in U.
  T scores[kDeltaChunkRows][kDeltaChunkRows + kDeltaRowPadding];    ///< D ∘ Q Kᵀ
  float state_decays[kDeltaChunkRows];                              ///< γ
  float final_decays[kDeltaChunkRows];                              ///< D_last
};

/// The chunks of one sequence of several rows. Each has a slot in `DeltaNetParams::chunks`.
struct SequenceChunks {
  /// A sequence may start and end within a chunk, so it has up to this many more than its rows fill.
  static constexpr int kMaxPartialCount = 2;

  SequenceRows sequence;
  int first_slot;

  /// `index` does not count the batch's decodes.
  __device__ SequenceChunks(const Batch& batch, int index)
      : sequence(batch.sequences[batch.decode_count + index]),
        first_slot(sequence.first_row / kDeltaChunkRows + kMaxPartialCount * index) {}

  static constexpr Index get_slot_count(const GatedDeltaNetOp& op) {
    return op.inputs.row_count / kDeltaChunkRows +
           Index{kMaxPartialCount} * (op.batch.sequence_count - op.batch.decode_count);
  }

  __device__ int get_first_position(int chunk) const {
    return (sequence.get_position(sequence.first_row) / kDeltaChunkRows + chunk) * kDeltaChunkRows;
  }
  __device__ int get_count() const { return ceil_div(sequence.length - get_first_position(0), kDeltaChunkRows); }
  /// Returns the step's row for token `index` of `chunk`, or -1 if it has none.
  __device__ int get_row(int chunk, int index) const {
    const int position = get_first_position(chunk) + index;
    const int row = position - sequence.get_position(0);
    return row >= sequence.first_row && position < sequence.length ? row : -1;
  }
  template <class T>
  __device__ ChunkFactors<T>& get_factors(const DeltaNetParams& params, int chunk, int head) const {
    return reinterpret_cast<ChunkFactors<T>*>(
        params.chunks)[Index{first_slot + chunk} * params.op.shape.heads.query_count + head];
  }
};

// delta_chunk_factors.cu
void compute_chunk_factors(CudaStream& stream, const DeltaNetParams& params);

}  // namespace rankwise::cuda
