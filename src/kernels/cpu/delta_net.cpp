#include "kernels/cpu/delta_net.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace rankwise::cpu {
namespace {

constexpr Index kDeltaBlockRows = 32;

/// Returns the history columns of one head of [Q|K|V], or for the index after the last head, those of [B|A].
Range get_history_columns(const DeltaNetShape& shape, int head) {
  if (head < shape.get_convolved_head_count()) return shape.get_channels(head);
  return {shape.get_channel_count(), shape.get_history_width()};
}

/// Calls `visit(values, offset)` for each contiguous part of `columns` in the history's row for `position`.
void visit_history(const GatedDeltaNetOp& op, const StatePages& state, int position, Range columns, const auto& visit) {
  const int tile_size = op.shape.get_tile_size();
  for (auto column = static_cast<int>(columns.begin); column < columns.end;) {
    const int count = std::min(static_cast<int>(columns.end) - column,
                               tile_size - op.get_history_index(position, column) % tile_size);
    visit(std::span(op.get_history(state, position, column), count), column - columns.begin);
    column += count;
  }
}

/// Copies `columns` of a token's [Q|K|V|B|A] from the step, or if it precedes the step, from the source's history.
void read_delta_inputs(const GatedDeltaNetOp& op, const SequenceRows& sequence, int position, Range columns,
                       float* target) {
  const int row = position - sequence.get_position(0);
  const Index gate_column = columns.begin - op.shape.get_channel_count();
  if (position < 0) {
    std::fill_n(target, columns.size(), 0.0F);
  } else if (row < sequence.first_row) {
    visit_history(op, op.get_table(sequence).get_source(), position, columns, [&](std::span<float> part, Index offset) {
      if (part.data() != target + offset) std::ranges::copy(part, target + offset);
    });
  } else {
    std::copy_n(
        gate_column < 0 ? op.inputs.get_row<float>(row) + columns.begin : op.gates.get_row<float>(row) + gate_column,
        columns.size(), target);
  }
}

void write_history(const GatedDeltaNetOp& op, const SequenceRows& sequence, Range columns) {
  const StateTable table = op.get_table(sequence);
  for (int index = 0; index < table.get_target_count(); ++index) {
    const Range positions = op.get_retained_positions(sequence, index);
    for (auto position = static_cast<int>(positions.begin); position < positions.end; ++position) {
      visit_history(op, table.get_target(index), position, columns, [&](std::span<float> part, Index offset) {
        read_delta_inputs(op, sequence, position, Range{0, std::ssize(part)}.shift_by(columns.begin + offset),
                          part.data());
      });
    }
  }
}

/// Replaces a row's [B|A] with its betas and log decays.
void activate_delta_gates(const GatedDeltaNetOp& op, float* gates) {
  const int head_count = op.shape.heads.query_count;
  for (int head = 0; head < head_count; ++head) {
    gates[head] = 1 / (1 + std::exp(-gates[head]));
    const float x = gates[head_count + head] + op.decay_biases[head];
    gates[head_count + head] = -op.decay_rates[head] * (std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x))));
  }
}

}  // namespace

DeltaNet::DeltaNet(const Simd& f32, ThreadPool& pool, bool is_exact) : f32_(f32), pool_(pool) {
  for (int thread = 0; thread < pool.get_thread_count(); ++thread) rules_.emplace_back(f32_, is_exact);
}

void DeltaNet::run(const GatedDeltaNetOp& op) {
  const Index row_count = list_segments(op);
  const Index head_count = op.shape.heads.query_count;
  // The extra columns keep a head's rows from mapping to one cache set.
  const DeltaFeatures features{
      channels_.get_matrix(row_count, op.shape.get_padded_channel_count() + kMaxLanes),
      gates_.get_matrix(row_count, 2 * head_count),
      outputs_.get_matrix(row_count, head_count * op.shape.get_tiles_per_head() * kStateTileColumns + kMaxLanes)};
  for (DeltaRule& rule : rules_) rule.reserve_memory(op.shape);
  compute_features(op, features);
  run_recurrences(op, features);
  write_results(op, features);
}

Index DeltaNet::list_segments(const GatedDeltaNetOp& op) {
  sequences_.clear();
  blocks_.clear();
  Index row_count = 0;
  for (const SequenceRows& sequence : std::span(op.batch.sequences, op.batch.sequence_count)) {
    if (sequence.length == 0) continue;
    const Range positions{op.get_table(sequence).get_source().length, sequence.length};
    sequences_.push_back({&sequence, positions, row_count});
    for (Index first = positions.begin; first < positions.end; first += kDeltaBlockRows) {
      row_count += blocks_.emplace_back(&sequence, positions.intersect({first, first + kDeltaBlockRows}), row_count)
                       .positions.size();
    }
  }
  return row_count;
}

void DeltaNet::compute_features(const GatedDeltaNetOp& op, const DeltaFeatures& features) {
  const DeltaNetShape& shape = op.shape;
  const int tasks_per_block = shape.get_convolved_head_count() + 1;
  const Index window_length = kDeltaBlockRows + shape.kernel_size - 1;
  const Matrix windows = windows_.get_matrix(pool_.get_thread_count() * window_length,
                                             std::max(shape.heads.key_size, shape.heads.value_size));
  const Matrix weights{const_cast<float*>(op.convolution),  // NOLINT(*-const-cast): it is only read.
                       DType::f32, shape.kernel_size, shape.get_channel_count(), shape.get_channel_count()};

  pool_.run(std::ssize(blocks_) * tasks_per_block, [&](Index task, int thread) {
    const Segment& block = blocks_[task / tasks_per_block];
    const auto head = static_cast<int>(task % tasks_per_block);
    const Range columns = get_history_columns(shape, head);
    const auto read_rows = [&](Index first_position, const Matrix& target) {
      for (Index row = 0; row < block.positions.end - first_position; ++row) {
        read_delta_inputs(op, *block.sequence, static_cast<int>(first_position + row), columns,
                          target.get_row<float>(row));
      }
    };
    if (head == shape.get_convolved_head_count()) {
      const Matrix gates = features.gates.slice_rows(block.get_feature_rows());
      read_rows(block.positions.begin, gates);
      for (Index row = 0; row < gates.row_count; ++row) activate_delta_gates(op, gates.get_row<float>(row));
      return;
    }
    const Matrix window = windows.slice_rows(Range{0, window_length}.shift_by(thread * window_length));
    read_rows(block.positions.begin + 1 - shape.kernel_size, window);
    float norm = head < 2 * shape.heads.kv_count ? 1 : 0;
    if (head < shape.heads.kv_count) norm /= std::sqrt(static_cast<float>(shape.heads.key_size));
    f32_.delta_net.convolve(
        {window, weights.slice_columns(columns), norm,
         features.channels.slice_rows(block.get_feature_rows()).slice_columns(shape.get_padded_channels(head))});
  });
}

void DeltaNet::run_recurrences(const GatedDeltaNetOp& op, const DeltaFeatures& features) {
  if (sequences_.empty()) return;
  // A state's columns are independent, so a head is divided if there are more threads than heads.
  const Index head_count = op.shape.heads.query_count;
  const Index tile_count = op.shape.get_tiles_per_head();
  const Index part_count = std::min(tile_count, ceil_div<Index>(pool_.get_thread_count(), head_count));
  // Sequences vary fastest, so that each thread's range of tasks has an equal share of a long one.
  pool_.run(std::ssize(sequences_) * head_count * part_count, [&](Index task, int thread) {
    const Segment& segment = sequences_[task % sequences_.size()];
    const Index part = task / std::ssize(sequences_);
    rules_[thread].run(op, *segment.sequence, features.slice_rows(segment.get_feature_rows()),
                       static_cast<int>(part / part_count),
                       partition_evenly(tile_count, part % part_count, part_count));
  });
}

void DeltaNet::write_results(const GatedDeltaNetOp& op, const DeltaFeatures& features) {
  const DeltaNetShape& shape = op.shape;
  const int tasks_per_block = shape.get_convolved_head_count() + 1;
  pool_.run(std::ssize(blocks_) * tasks_per_block, [&](Index task, int /*thread*/) {
    const Segment& block = blocks_[task / tasks_per_block];
    const SequenceRows& sequence = *block.sequence;
    const auto head = static_cast<int>(task % tasks_per_block);
    if (block.positions.end == sequence.length) write_history(op, sequence, get_history_columns(shape, head));
    if (head >= shape.heads.query_count) return;
    const Index column = Index{head} * shape.heads.value_size;
    const Matrix values = features.get_outputs(shape, head).slice_rows(block.get_feature_rows());
    for (Index i = 0; i < values.row_count; ++i) {
      const Index row = block.positions.begin + i - sequence.get_position(0);
      if (row < sequence.first_row) continue;
      f32_.delta_net.normalize_head(op, values.get_row<float>(i),
                                    op.inputs.get_row<float>(row) + shape.get_channel_count() + column,
                                    op.output.get_row<float>(row) + column);
    }
  });
}

}  // namespace rankwise::cpu
