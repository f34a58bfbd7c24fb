#include "kernels/cpu/delta_rule.hpp"

#include <algorithm>
#include <cmath>

#include "kernels/cpu/f32_gemm.hpp"

namespace rankwise::cpu {
namespace {

/// Fewer tokens update the state one at a time.
constexpr Index kMinDeltaChunkRows = 4;
/// A smaller decay is zero, so that states do not become subnormal.
constexpr float kMinLogDecay = -64;

Strided<float> get_tile_view(const Matrix& state, Index tile) {
  return {state.get_row<float>(0) + tile * kStateTileColumns, state.stride};
}

void copy_state_tile(Strided<float> source, Index row_count, Strided<float> target) {
  for (Index row = 0; row < row_count; ++row) {
    std::copy_n(source.first + row * source.stride, kStateTileColumns, target.first + row * target.stride);
  }
}

}  // namespace

DeltaRule::Operands DeltaRule::Operands::slice_rows(Range rows) const {
  return {queries.slice_rows(rows), keys.slice_rows(rows),       values.slice_rows(rows),
          betas.slice_rows(rows),   log_decays.slice_rows(rows), outputs.slice_rows(rows)};
}

void DeltaRule::reserve_memory(const DeltaNetShape& shape) {
  const Index key_size = shape.get_tile_row_count();
  // The extra columns keep the rows from mapping to a few cache sets.
  const Matrix wide =
      memory_.get_matrix(key_size + kDeltaChunkRows, Index{shape.get_tiles_per_head()} * kStateTileColumns + kMaxLanes);
  state_ = wide.slice_first_rows(key_size);
  updates_ = wide.slice_rows({key_size, wide.row_count});
  const Matrix narrow = narrow_memory_.get_matrix(key_size + 2 * kDeltaChunkRows, kDeltaChunkRows);
  transposed_keys_ = narrow.slice_first_rows(key_size);
  key_products_ = narrow.slice_rows({key_size, key_size + kDeltaChunkRows});
  query_products_ = narrow.slice_rows({key_size + kDeltaChunkRows, narrow.row_count});
}

void DeltaRule::run(const GatedDeltaNetOp& op, const SequenceRows& sequence, const DeltaFeatures& features, int head,
                    Range tiles) const {
  const DeltaNetShape& shape = op.shape;
  const Heads& heads = shape.heads;
  const Range columns{tiles.begin * kStateTileColumns, tiles.end * kStateTileColumns};
  const auto get_channels = [&](int index) {
    return features.channels.slice_columns(shape.get_padded_channels(index));
  };
  const Operands tokens{get_channels(heads.get_kv_head(head)),
                        get_channels(heads.kv_count + heads.get_kv_head(head)),
                        get_channels(2 * heads.kv_count + head).slice_columns(columns),
                        features.gates.slice_columns({head, head + 1}),
                        features.gates.slice_columns(Range{head, head + 1}.shift_by(heads.query_count)),
                        features.get_outputs(shape, head).slice_columns(columns)};
  const auto get_stored_tile = [&](const StatePages& pages, Index tile) {
    const auto index = static_cast<int>(Index{head} * shape.get_tiles_per_head() + tiles.begin + tile);
    return Strided<float>{op.states.get_tile(pages, index), kStateTileColumns};
  };
  const StateTable table = op.get_table(sequence);
  const StatePages source = table.get_source();

  if (tokens.keys.row_count == 1 && source.length > 0 && table.get_target_count() == 1 &&
      table.get_target(0).length == sequence.length) {
    for (Index tile = 0; tile < tiles.size(); ++tile) {
      update_tile(tokens, tile, {get_stored_tile(source, tile).first, kStateTileColumns},
                  get_stored_tile(table.get_target(0), tile));
    }
    return;
  }

  const Matrix state = state_.slice_columns({0, columns.size()});
  if (source.length == 0) std::fill_n(state.get_row(0), state.get_byte_count(), std::byte{});
  for (Index tile = 0; tile < tiles.size() && source.length > 0; ++tile) {
    copy_state_tile(get_stored_tile(source, tile), state.row_count, get_tile_view(state, tile));
  }
  Range rows;
  for (int index = 0; index < table.get_target_count(); ++index) {
    const StatePages target = table.get_target(index);
    rows = {rows.end, target.length - source.length};
    update_state(tokens.slice_rows(rows), state);
    for (Index tile = 0; tile < tiles.size(); ++tile) {
      copy_state_tile(get_tile_view(state, tile), state.row_count, get_stored_tile(target, tile));
    }
  }
  update_state(tokens.slice_rows({rows.end, tokens.keys.row_count}), state);
}

void DeltaRule::update_tile(const Operands& token, Index tile, Strided<const float> source,
                            Strided<float> target) const {
  const float log_decay = *token.log_decays.get_row<float>(0);
  f32_->delta_net.update_tile({.key_size = token.keys.column_count,
                               .query = token.queries.get_row<float>(0),
                               .key = token.keys.get_row<float>(0),
                               .value = get_tile_view(token.values, tile).first,
                               .decay = log_decay < kMinLogDecay ? 0 : std::exp(log_decay),
                               .beta = *token.betas.get_row<float>(0),
                               .source = source,
                               .target = target,
                               .output = get_tile_view(token.outputs, tile).first});
}

void DeltaRule::update_state(const Operands& tokens, const Matrix& state) const {
  Range rows{0, tokens.keys.row_count};
  for (; !is_exact_ && rows.size() >= kMinDeltaChunkRows; rows.begin += kDeltaChunkRows) {
    update_chunk(tokens.slice_rows(rows.intersect({rows.begin, rows.begin + kDeltaChunkRows})), state);
  }
  for (Index row = rows.begin; row < rows.end; ++row) {
    const Operands token = tokens.slice_rows({row, row + 1});
    for (Index tile = 0; tile < state.column_count / kStateTileColumns; ++tile) {
      const Strided<float> view = get_tile_view(state, tile);
      update_tile(token, tile, {view.first, view.stride}, view);
    }
  }
}

void DeltaRule::update_chunk(const Operands& chunk, const Matrix& state) const {
  const Index row_count = chunk.keys.row_count;
  const Matrix transposed_keys = transposed_keys_.slice_columns({0, row_count});
  for (Index row = 0; row < row_count; ++row) {
    const auto* const key = chunk.keys.get_row<float>(row);
    auto* const column = transposed_keys.get_row<float>(0) + row;
    for (Index i = 0; i < transposed_keys.row_count; ++i) column[i * transposed_keys.stride] = key[i];
  }
  const DeltaChunkParams params{.values = chunk.values,
                                .log_decays = {chunk.log_decays.get_row<float>(0), chunk.log_decays.stride},
                                .betas = {chunk.betas.get_row<float>(0), chunk.betas.stride},
                                .key_products = key_products_.slice_columns({0, row_count}),
                                .query_products = query_products_.slice_columns({0, row_count}),
                                .updates = updates_.slice_first_rows(row_count).slice_columns({0, state.column_count}),
                                .outputs = chunk.outputs,
                                .state = state};
  multiply_f32(*f32_, chunk.keys, transposed_keys, params.key_products, false);
  multiply_f32(*f32_, chunk.queries, transposed_keys, params.query_products, false);
  multiply_f32(*f32_, chunk.keys, state, params.updates, false);
  multiply_f32(*f32_, chunk.queries, state, params.outputs, false);
  f32_->delta_net.solve_chunk(params);
  multiply_f32(*f32_, transposed_keys, params.updates, state, true);
}

}  // namespace rankwise::cpu
