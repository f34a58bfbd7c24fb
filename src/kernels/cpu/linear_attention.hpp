#pragma once

#include "kernels/cpu/memory.hpp"
#include "kernels/cpu/simd.hpp"
#include "kernels/cpu/thread_pool.hpp"

namespace rankwise::cpu {

/// Chunked linear attention. A task is one KV head of one sequence. A query attends to earlier chunks through the
/// state, and to its own chunk through a score matrix. A column of ones after the values yields the denominator.
class LinearAttention {
 public:
  /// `f32` holds the f32 kernels, whose panels are row-major [depth, rows] matrices.
  LinearAttention(const Simd& f32, ThreadPool& pool) : f32_(f32), pool_(pool) {}

  void run(const LinearAttentionOp& op);

 private:
  /// One thread's matrices.
  struct Workspace {
    Matrix features;  ///< φ of the keys, and then of each head's queries.
    Matrix keys;      ///< φ of the keys, transposed.
    Matrix values;
    Matrix scores;
    Matrix sums;
  };

  void process_chunk(const LinearAttentionOp& op, int kv_head, Range rows, const Matrix& state,
                     const Workspace& workspace) const;

  Simd f32_;
  ThreadPool& pool_;
  Scratch features_, keys_, values_, scores_, sums_;
};

}  // namespace rankwise::cpu
