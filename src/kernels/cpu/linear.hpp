#pragma once

#include "kernels/backend.hpp"
#include "kernels/cpu/memory.hpp"
#include "kernels/cpu/packed_weight.hpp"
#include "kernels/cpu/simd.hpp"
#include "kernels/cpu/thread_pool.hpp"

namespace rankwise::cpu {

/// Runs `LinearOp`. A task multiplies a band of input rows by one weight panel, and applies the epilogue.
class Linear {
 public:
  /// The maximum row count of a band. The weight is read once per band.
  static constexpr Index kMaxBandRows = 43 * kTileRows;

  Linear(const Simd& simd, ThreadPool& pool) : simd_(simd), pool_(pool) {}

  void run(const LinearOp& op);
  /// Normalizes the output of a QKV projection, and applies its RoPE and cache epilogue.
  void run(const QkNormOp& op) const;

  // The steps of `run`, for a caller that schedules several GEMMs together. They read only the shape of `op.input`.

  /// Returns the shape of the packed input: the operand type, laid out as [K block][row][column in the block]. For
  /// the integer GEMM, it has one opaque row for each input row.
  Matrix get_packed_layout(const LinearOp& op) const;
  /// Writes `factor * values` as `row` of the packed `input`.
  void pack_row(const LinearOp& op, const float* values, float factor, const Matrix& input, Index row) const;
  void run_task(const LinearOp& op, const Matrix& input, Range rows, Index panel, int thread) const;

 private:
  /// One task's tile of y.
  struct OutputTile {
    Range rows;
    Range columns;
    Matrix y;
    float* group_sums = nullptr;  ///< Scratch with the layout of `y`, for a quantized weight.
  };

  /// Runs the prologue, and returns the packed input.
  Matrix prepare_input(const LinearOp& op);
  /// output = start + input weightᵀ, for `tile` and the input columns in `depth`. It ignores an 8-bit weight's scales.
  void accumulate(const LinearOp& op, const Matrix& input, const OutputTile& tile, Range depth,
                  Strided<const float> start, float* output) const;
  /// Computes `tile.y`, with the bias, over the input columns in `depth`.
  void multiply(const LinearOp& op, const Matrix& input, const OutputTile& tile, Range depth) const;
  void multiply_fixed_point(const LinearOp& op, const Matrix& input, const OutputTile& tile,
                            const FixedPointEpilogue& epilogue) const;
  void apply_epilogue(const StoreEpilogue& store, const OutputTile& tile) const;
  void apply_epilogue(const ActivationEpilogue& activate, const OutputTile& tile) const;
  void apply_epilogue(const RopeCacheEpilogue& rotate, const OutputTile& tile) const;

  const Simd& simd_;
  ThreadPool& pool_;
  Scratch input_;
  Scratch tile_memory_;
  Matrix tiles_ = tile_memory_.get_matrix(2 * kMaxBandRows * pool_.get_thread_count(), kPanelRows);
};

}  // namespace rankwise::cpu
