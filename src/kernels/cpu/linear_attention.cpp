#include "kernels/cpu/linear_attention.hpp"

#include <algorithm>
#include <cstring>

#include "kernels/cpu/f32_gemm.hpp"

namespace rankwise::cpu {
namespace {

/// Scores are computed for this many queries at a time, up to the position of the last one.
constexpr Index kLinearQueryTileRows = 4 * kTileRows;

}  // namespace

void LinearAttention::run(const LinearAttentionOp& op) {
  const Heads& heads = op.cache.heads;
  const Index chunk_size = std::min<Index>(op.chunk_size, op.qkv.row_count);
  const Index thread_count = pool_.get_thread_count();
  const Index width = heads.get_state_width();
  const Workspace buffers{features_.get_matrix(thread_count * chunk_size, heads.key_size),
                          keys_.get_matrix(thread_count * heads.key_size, chunk_size),
                          values_.get_matrix(thread_count * chunk_size, width),
                          scores_.get_matrix(thread_count * kLinearQueryTileRows, chunk_size),
                          sums_.get_matrix(thread_count * kLinearQueryTileRows, width)};
  const Matrix states{op.cache.data, DType::f32, op.cache.page_count * heads.kv_count * heads.key_size, width, width};

  pool_.run(Index{op.batch.sequence_count} * heads.kv_count, [&](Index task, int thread) {
    const SequenceRows& sequence = op.batch.sequences[task / heads.kv_count];
    if (sequence.length == 0) return;
    const auto kv_head = static_cast<int>(task % heads.kv_count);
    const Index state_index = Index{op.batch.pages[sequence.page_table_offset]} * heads.kv_count + kv_head;
    const Matrix state = states.slice_rows(Range{0, heads.key_size}.shift_by(state_index * heads.key_size));
    if (sequence.length == sequence.row_count) std::memset(state.data, 0, state.get_byte_count());

    const auto get_thread_rows = [&](const Matrix& matrix) {
      return matrix.slice_rows(partition_evenly(matrix.row_count, thread, thread_count));
    };
    const Workspace workspace{get_thread_rows(buffers.features), get_thread_rows(buffers.keys),
                              get_thread_rows(buffers.values), get_thread_rows(buffers.scores),
                              get_thread_rows(buffers.sums)};
    for (Index first = 0; first < sequence.row_count; first += chunk_size) {
      const Range rows{first, std::min<Index>(first + chunk_size, sequence.row_count)};
      process_chunk(op, kv_head, rows.shift_by(sequence.first_row), state, workspace);
    }
  });
}

void LinearAttention::process_chunk(const LinearAttentionOp& op, int kv_head, Range rows, const Matrix& state,
                                    const Workspace& workspace) const {
  const Heads& heads = op.cache.heads;
  const Matrix qkv = op.qkv.slice_rows(rows);
  const Matrix keys = workspace.keys.slice_columns({0, qkv.row_count});
  const Matrix values = workspace.values.slice_first_rows(qkv.row_count);
  const auto compute_features = [&](Index head) {
    for (Index row = 0; row < qkv.row_count; ++row) {
      f32_.apply_feature_map(qkv.get_row<float>(row) + head * heads.key_size, heads.key_size,
                             workspace.features.get_row<float>(row));
    }
    return workspace.features.slice_first_rows(qkv.row_count);
  };

  const Matrix key_rows = compute_features(heads.query_count + kv_head);
  for (Index row = 0; row < qkv.row_count; ++row) {
    for (Index i = 0; i < heads.key_size; ++i) keys.get_row<float>(i)[row] = key_rows.get_row<float>(row)[i];
    const float* const value =
        qkv.get_row<float>(row) + heads.get_value_columns().begin + Index{kv_head} * heads.value_size;
    float* const end = std::copy_n(value, heads.value_size, values.get_row<float>(row));
    std::fill(end, values.get_row<float>(row) + values.column_count, 0.0F);
    *end = 1;
  }

  const Range group = heads.get_query_heads(kv_head);
  for (Index head = group.begin; head < group.end; ++head) {
    const Matrix queries = compute_features(head);
    for (Index first = 0; first < qkv.row_count; first += kLinearQueryTileRows) {
      const Range part{first, std::min(first + kLinearQueryTileRows, qkv.row_count)};
      const Matrix scores = workspace.scores.slice_first_rows(part.size()).slice_columns({0, part.end});
      const Matrix sums = workspace.sums.slice_first_rows(part.size());
      multiply_f32(f32_, queries.slice_rows(part), keys, scores, false);
      for (Index row = 0; row < scores.row_count; ++row) {
        std::fill(scores.get_row<float>(row) + first + row + 1, scores.get_row<float>(row) + part.end, 0.0F);
      }
      multiply_f32(f32_, queries.slice_rows(part), state, sums, false);
      multiply_f32(f32_, scores, values, sums, true);
      for (Index row = 0; row < sums.row_count; ++row) {
        const float* const sum = sums.get_row<float>(row);
        const float scale = 1 / (sum[heads.value_size] + kLinearAttentionEpsilon);
        std::transform(sum, sum + heads.value_size,
                       op.output.get_row<float>(rows.begin + first + row) + head * heads.value_size,
                       [scale](float value) { return value * scale; });
      }
    }
  }
  multiply_f32(f32_, keys, values, state, true);
}

}  // namespace rankwise::cpu
