#pragma once

// The launchers of paged attention, and the form of the operation that their kernels take.

#include "kernels/cuda/common/stream.hpp"

namespace rankwise::cuda {

/// A `PagedAttentionOp` without its `CacheMode`, which selects the kernel.
struct AttentionParams {
  AttentionParams(const PagedAttentionOp& op, bool exact)
      : queries(op.queries),
        cache(op.cache),
        batch(op.batch),
        scale(op.scale),
        mask(op.mask),
        output(op.output),
        selected_pages(op.selected_pages.value_or(SelectedPages{})),
        parts(op.parts.value_or(AttentionParts{})),
        is_exact(exact) {
    if (has_parts()) mask.sinks = nullptr;
  }

  constexpr bool is_sparse() const { return selected_pages.budget > 0; }
  constexpr bool is_sparse_at(int position) const {
    return is_sparse() && mask.get_visible_pages(position).size() > selected_pages.budget;
  }
  constexpr bool has_parts() const { return parts.data != nullptr; }
  /// A chunk is a sequence with several rows in the step.
  constexpr int get_chunk_count() const { return batch.sequence_count - batch.decode_count; }
  constexpr Range get_chunk_rows() const { return {batch.decode_count, queries.row_count}; }
  /// Returns true if there are chunks, and their mean length is that of a draft's verification.
  constexpr bool has_short_chunks() const {
    constexpr Index kMaxMeanRowCount = 16;
    return get_chunk_count() > 0 && get_chunk_rows().size() <= kMaxMeanRowCount * get_chunk_count();
  }

  Matrix queries;
  KvCache cache;
  Batch batch;
  float scale;
  AttentionMask mask;
  Matrix output;
  SelectedPages selected_pages;
  AttentionParts parts;
  bool is_exact;
};

/// Selects and launches the kernels of `op`. The remaining functions are its alternatives.
void launch_paged_attention(CudaStream& stream, const PagedAttentionOp& op, bool exact);

/// The tensor core kernels, which are the next five, take 16-bit types and heads that are multiples of 16 up to this.
inline constexpr int kMaxHeadSize = 256;
/// The queries that share one read of a page, in the multi-row kernel and in the prefill kernel.
inline constexpr int kMultiRowQueries = 64;
inline constexpr int kPrefillQueries = 128;

/// For the decode rows.
void launch_decode_attention(CudaStream& stream, const AttentionParams& op);
/// For chunks that are too short to fill the GPU unless their keys are split. It reads every visible page.
void launch_multi_row_attention(CudaStream& stream, const AttentionParams& op);
/// For long chunks. It reads every visible page, and writes no parts.
void launch_prefill_attention(CudaStream& stream, const AttentionParams& op);
/// For chunks with selected pages or parts.
void launch_sparse_prefill_attention(CudaStream& stream, const AttentionParams& op);

// The batch-invariant kernels, for all rows.
void launch_exact_attention(CudaStream& stream, const AttentionParams& op);
void launch_reference_attention(CudaStream& stream, const AttentionParams& op);

/// For an `MlaCache`, a `LowRankCache`, or in 16 bits, a `KeyValueCache` with heads of any size.
void launch_latent_attention(CudaStream& stream, const PagedAttentionOp& attention, bool exact);

}  // namespace rankwise::cuda
