#include "kernels/cpu/heads.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "kernels/cpu/packed_weight.hpp"

namespace rankwise::cpu {

void write_cos_sin(Index position, std::span<const float> frequencies, float scale, float* cos_sin) {
  for (const float frequency : frequencies) {
    const float angle = static_cast<float>(position) * frequency;
    *cos_sin++ = scale * std::cos(angle);
    *cos_sin++ = scale * std::sin(angle);
  }
}

float compute_mean_square(std::span<const float> head) {
  return std::transform_reduce(head.begin(), head.end(), head.begin(), 0.0F) / static_cast<float>(head.size());
}

void apply_rms_norm(std::span<float> head, float mean_square, float epsilon, const float* weight) {
  const float scale = 1 / std::sqrt(mean_square + epsilon);
  for (float& value : head) value = value * scale * *weight++;
}

void write_mean_squares(const MeanSquaresOp& op, Index row) {
  auto* terms = op.output.get_row<float>(row);
  std::fill_n(terms, op.output.column_count, 0.0F);
  for (const auto& [columns, first_head, global_head_count] : {op.queries, op.keys}) {
    for (Index head = 0; head * op.head_size < columns.size(); ++head) {
      const std::span values(op.qkv.get_row<float>(row) + columns.begin + head * op.head_size, op.head_size);
      terms[first_head + head] = compute_mean_square(values) / static_cast<float>(global_head_count);
    }
    terms += global_head_count;
  }
}

void normalize_qk_heads(const QkNormOp& op, Index row) {
  const Heads& heads = op.epilogue.cache.heads;
  const bool per_head = op.mean_squares.empty();
  std::array<float, 2> means{};
  if (!per_head) {
    const float* const terms = op.mean_squares.get_row<float>(row);
    const float* const key_terms = terms + op.get_query_term_count();
    means = {std::accumulate(terms, key_terms, 0.0F),
             std::accumulate(key_terms, terms + op.mean_squares.column_count, 0.0F)};
  }
  for (Index column = 0; column < heads.get_key_columns().end; column += heads.key_size) {
    const std::span head(op.qkv.get_row<float>(row) + column, heads.key_size);
    const Index part = heads.get_key_columns().contains(column) ? 1 : 0;
    apply_rms_norm(head, per_head ? compute_mean_square(head) : means[part], op.epsilon,
                   op.weight + (per_head ? part * heads.key_size : column));
  }
  if (!op.normalizes_values) return;
  const Range value_columns = heads.get_value_columns();
  for (Index column = value_columns.begin; column < value_columns.end; column += heads.value_size) {
    const std::span head(op.qkv.get_row<float>(row) + column, heads.value_size);
    const float scale = 1 / std::sqrt(compute_mean_square(head) + op.epsilon);
    for (float& value : head) value *= scale;
  }
}

void multiply_block(const Simd& simd, const Matrix& left, const Weight& weight, Range rows, Index first_column,
                    const Matrix& output) {
  const Panels& panels = PackedWeight::downcast(weight).get_panels();
  for (Range part{rows.begin, rows.begin}; part.end < rows.end;) {
    // A part that starts inside a strip ends with it, because the next strip is not adjacent.
    const Index limit = round_up(part.end + 1, part.end % kStripRows == 0 ? kPanelRows : kStripRows);
    part = {part.end, std::min(limit, rows.end)};
    const Index panel = part.begin / kPanelRows;
    const Index offset = panels.get_row_offset(part.begin);
    simd.multiply({.row_count = left.row_count,
                   .column_count = part.size(),
                   .depth = left.column_count,
                   .left = {left.data, left.stride},
                   .right = {panels.get_address(panel, first_column) + offset, kStripRows},
                   .output = {output.get_row<float>(0) + part.begin - rows.begin, output.stride},
                   .prefetch_address =
                       panels.get_address(std::min(panel + 1, panels.get_panel_count() - 1), first_column) + offset,
                   .strip_stride = panels.get_strip_stride()});
  }
}

void HeadGemm::run(const HeadGemmOp& op) {
  constexpr Index kBandRows = 16 * kTileRows;
  const Index input_size = op.input.column_count / op.head_count;
  const Index output_size = op.output.column_count / op.head_count;
  const Index depth = input_size - op.passthrough_size;
  const Index width = output_size - op.passthrough_size;
  const Matrix operands = operands_.get_matrix(pool_.get_thread_count() * kBandRows, depth, simd_.operand_type);
  const Matrix outputs = outputs_.get_matrix(pool_.get_thread_count() * kBandRows, width + kMaxLanes);
  const Index band_count = ceil_div(op.input.row_count, kBandRows);
  pool_.run(band_count * op.head_count, [&](Index task, int thread) {
    const Index head = task % op.head_count;
    const Range band = partition_evenly(op.input.row_count, task / op.head_count, band_count);
    const Range thread_rows = Range{0, band.size()}.shift_by(thread * kBandRows);
    const Matrix left = operands.slice_rows(thread_rows);
    const Matrix y = outputs.slice_rows(thread_rows);
    const auto input = [&](Index row) { return op.input.get_row<float>(band.begin + row) + head * input_size; };
    for (Index row = 0; row < left.row_count; ++row) {
      simd_.convert_from_f32(input(row) + op.passthrough_size, depth, 1, left.type, left.get_row(row));
    }
    multiply_block(simd_, left, *op.weight, Range{0, width}.shift_by(op.splits_columns ? 0 : head * width),
                   op.splits_columns ? head * depth : 0, y);
    for (Index row = 0; row < y.row_count; ++row) {
      float* const output = op.output.get_row<float>(band.begin + row) + head * output_size;
      simd_.copy(y.get_row<float>(row), width, std::copy_n(input(row), op.passthrough_size, output));
    }
  });
}

}  // namespace rankwise::cpu
