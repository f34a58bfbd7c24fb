#pragma once

#include "kernels/cpu/memory.hpp"
#include "kernels/cpu/simd.hpp"

namespace rankwise::cpu {

/// The recurrence's f32 operands, with one row for each token that a step computes or replays.
struct DeltaFeatures {
  Matrix channels;  ///< [q|k|v], in `DeltaNetShape::get_padded_channels`.
  Matrix gates;     ///< [betas|log decays]
  Matrix outputs;   ///< q S, with padded heads.

  DeltaFeatures slice_rows(Range rows) const {
    return {channels.slice_rows(rows), gates.slice_rows(rows), outputs.slice_rows(rows)};
  }
  Matrix get_outputs(const DeltaNetShape& shape, int head) const {
    const Index width = Index{shape.get_tiles_per_head()} * kStateTileColumns;
    return outputs.slice_columns(Range{0, width}.shift_by(head * width));
  }
};

/// One thread's recurrence of `GatedDeltaNetOp`. A decode updates the state in its pages. Otherwise the state is copied
/// to a contiguous matrix, which GEMMs update once for every `kDeltaChunkRows` tokens.
class DeltaRule {
 public:
  DeltaRule(const Simd& f32, bool is_exact) : f32_(&f32), is_exact_(is_exact) {}

  /// Must precede `run`, which does not allocate.
  void reserve_memory(const DeltaNetShape& shape);
  /// Computes `tiles` of one value head. `features` has the rows of `sequence`, from its source's length on.
  void run(const GatedDeltaNetOp& op, const SequenceRows& sequence, const DeltaFeatures& features, int head,
           Range tiles) const;

 private:
  /// The columns of `DeltaFeatures` that one call of `run` uses.
  struct Operands {
    Matrix queries, keys, values, betas, log_decays, outputs;

    Operands slice_rows(Range rows) const;
  };

  void update_tile(const Operands& token, Index tile, Strided<const float> source, Strided<float> target) const;
  void update_state(const Operands& tokens, const Matrix& state) const;
  void update_chunk(const Operands& chunk, const Matrix& state) const;

  const Simd* f32_;
  bool is_exact_;
  Scratch memory_;
  Scratch narrow_memory_;
  Matrix state_, updates_, transposed_keys_, key_products_, query_products_;
};

}  // namespace rankwise::cpu
