// The gated delta rule, one token at a time, which is batch-invariant. A warp keeps one tile of a state in registers.

#include "kernels/cuda/delta_net/delta_net.cuh"

namespace rankwise::cuda {
namespace {

constexpr int kRecurrentWarps = 2;
constexpr int kStateColumnsPerLane = 4;
constexpr int kLanesPerStateRow = kStateTileColumns / kStateColumnsPerLane;
constexpr int kStateRowsPerRun = 16;
/// The distance between a lane's runs of rows.
constexpr int kStateRunStride = kStateRowsPerRun * kWarpSize / kLanesPerStateRow;

/// A lane holds `kRunCount` runs of consecutive rows, and `kStateColumnsPerLane` columns of each.
template <class T, int kRunCount>
class RecurrentTile {
 public:
  using Columns = Floats<kStateColumnsPerLane>;

  /// A lane's part of one token's operands.
  struct Token {
    Packed<T, kStateRowsPerRun> queries[kRunCount];
    Packed<T, kStateRowsPerRun> keys[kRunCount];
    Packed<T, kStateColumnsPerLane> values;
    DeltaGate gate;
  };

  __device__ RecurrentTile(const DeltaNetParams& params, int tile)
      : params_(params),
        shape_(params.op.shape),
        tile_(tile),
        head_(tile / shape_.get_tiles_per_head()),
        first_row_(get_lane_index() / kLanesPerStateRow * kStateRowsPerRun),
        tile_column_(get_lane_index() % kLanesPerStateRow * kStateColumnsPerLane),
        head_column_(tile % shape_.get_tiles_per_head() * kStateTileColumns + tile_column_),
        query_column_(shape_.heads.get_kv_head(head_) * shape_.get_tile_row_count() + first_row_) {}

  __device__ void load_state(const StatePages& source) {
    const float* const tile = source.length > 0 ? params_.op.states.get_tile(source, tile_) : nullptr;
#pragma unroll
    for (int i = 0; i < kRowCount; ++i) {
      const bool is_stored = tile != nullptr && has_run(i / kStateRowsPerRun);
      state_[i] = is_stored ? load<kStateColumnsPerLane>(tile + get_offset(i)) : Columns{};
    }
  }

  __device__ void store_state(const StatePages& target) const {
    float* const tile = params_.op.states.get_tile(target, tile_);
#pragma unroll
    for (int i = 0; i < kRowCount; ++i) {
      if (has_run(i / kStateRowsPerRun)) store(tile + get_offset(i), state_[i]);
    }
  }

  __device__ Token load_token(int feature_row) const {
    const T* const features = params_.features.template get_row<T>(feature_row);
    Token token{};
#pragma unroll
    for (int run = 0; run < kRunCount; ++run) {
      if (!has_run(run)) continue;
      const T* const queries = features + query_column_ + run * kStateRunStride;
      token.queries[run] = load_packed<kStateRowsPerRun>(queries);
      token.keys[run] = load_packed<kStateRowsPerRun>(queries + shape_.heads.kv_count * shape_.get_tile_row_count());
    }
    const Index value_column = shape_.get_padded_channels(2 * shape_.heads.kv_count + head_).begin + head_column_;
    token.values = load_packed<kStateColumnsPerLane>(features + value_column);
    token.gate = params_.gates[Index{feature_row} * shape_.heads.query_count + head_];
    return token;
  }

  __device__ void update_state(const Token& token) {
    const float decay = expf(token.gate.log_decay);
    const Columns predictions = multiply_state(token.keys);
    Columns updates = token.values.unpack();
#pragma unroll
    for (int c = 0; c < kStateColumnsPerLane; ++c) {
      updates.values[c] = fmaf(-decay, predictions.values[c], updates.values[c]) * token.gate.beta;
    }
#pragma unroll
    for (int run = 0; run < kRunCount; ++run) {
      const Floats<kStateRowsPerRun> keys = token.keys[run].unpack();
#pragma unroll
      for (int i = 0; i < kStateRowsPerRun * kStateColumnsPerLane; ++i) {
        float& value = state_[run * kStateRowsPerRun + i / kStateColumnsPerLane].values[i % kStateColumnsPerLane];
        value = fmaf(keys.values[i / kStateColumnsPerLane], updates.values[i % kStateColumnsPerLane], value * decay);
      }
    }
  }

  __device__ void write_output(const Token& token, int row) const {
    const Columns outputs = multiply_state(token.queries);
    const int value_size = shape_.heads.value_size;
    T* const target = params_.op.output.template get_row<T>(row) + head_ * value_size + head_column_;
#pragma unroll
    for (int c = 0; c < kStateColumnsPerLane; ++c) {
      if (first_row_ == 0 && head_column_ + c < value_size) target[c] = static_cast<T>(outputs.values[c]);
    }
  }

 private:
  static constexpr int kRowCount = kRunCount * kStateRowsPerRun;

  __device__ bool has_run(int run) const { return first_row_ + run * kStateRunStride < shape_.get_tile_row_count(); }
  __device__ int get_offset(int i) const {
    const int row = first_row_ + i / kStateRowsPerRun * kStateRunStride + i % kStateRowsPerRun;
    return row * kStateTileColumns + tile_column_;
  }

  /// Returns this lane's columns of `vector` times the state.
  __device__ Columns multiply_state(const Packed<T, kStateRowsPerRun> (&vector)[kRunCount]) const {
    Columns sums{};
#pragma unroll
    for (int run = 0; run < kRunCount; ++run) {
      const Floats<kStateRowsPerRun> factors = vector[run].unpack();
#pragma unroll
      for (int i = 0; i < kStateRowsPerRun * kStateColumnsPerLane; ++i) {
        const int row = i / kStateColumnsPerLane;
        const int c = i % kStateColumnsPerLane;
        sums.values[c] = fmaf(factors.values[row], state_[run * kStateRowsPerRun + row].values[c], sums.values[c]);
      }
    }
#pragma unroll
    for (int distance = kLanesPerStateRow; distance < kWarpSize; distance *= 2) {
#pragma unroll
      for (float& sum : sums.values) sum += __shfl_xor_sync(kAllLanes, sum, distance);
    }
    return sums;
  }

  const DeltaNetParams& params_;
  const DeltaNetShape& shape_;
  int tile_;
  int head_;
  int first_row_;
  int tile_column_;
  int head_column_;
  int query_column_;
  Columns state_[kRowCount];
};

/// The grid is [groups of tiles, sequences].
template <class T, int kRunCount>
__global__ void __launch_bounds__(kRecurrentWarps* kWarpSize)
    recurrent_delta_rule_kernel(const __grid_constant__ DeltaNetParams params) {
  chain_grid_dependency();
  const GatedDeltaNetOp& op = params.op;
  const auto sequence_index = static_cast<int>(blockIdx.y);
  const SequenceRows sequence = op.batch.sequences[sequence_index];
  const int tile_index = static_cast<int>(blockIdx.x) * kRecurrentWarps + get_warp_index();
  if (tile_index >= op.shape.heads.query_count * op.shape.get_tiles_per_head()) return;
  if (sequence.length == 0 || params.is_chunked(sequence)) return;

  const StateTable table = op.get_table(sequence);
  RecurrentTile<T, kRunCount> tile(params, tile_index);
  tile.load_state(table.get_source());
  int position = table.get_source().length;
  auto next = tile.load_token(params.get_feature_row(sequence, sequence_index, position));
  for (int index = 0; index <= table.get_target_count(); ++index) {
    const bool is_target = index < table.get_target_count();
    for (const int end = is_target ? table.get_target(index).length : sequence.length; position < end; ++position) {
      const auto token = next;
      if (position + 1 < sequence.length) {
        next = tile.load_token(params.get_feature_row(sequence, sequence_index, position + 1));
      }
      tile.update_state(token);
      const int row = position - sequence.get_position(0);
      if (row >= sequence.first_row) tile.write_output(token, row);
    }
    if (is_target) tile.store_state(table.get_target(index));
  }
}

}  // namespace

void launch_recurrent_delta_rule(CudaStream& stream, const DeltaNetParams& params) {
  static_assert(kMaxDeltaNetHeadSize == 2 * kStateRunStride);
  const DeltaNetShape& shape = params.op.shape;
  const int tile_count = shape.heads.query_count * shape.get_tiles_per_head();
  const Grid grid{dim3(ceil_div(tile_count, kRecurrentWarps), params.op.batch.sequence_count),
                  kRecurrentWarps * kWarpSize};
  dispatch_type(params.features.type, [&]<class T>(T) {
    const bool has_one_run = shape.heads.key_size <= kStateRunStride;
    launch(stream, has_one_run ? recurrent_delta_rule_kernel<T, 1> : recurrent_delta_rule_kernel<T, 2>, grid, params);
  });
}

}  // namespace rankwise::cuda
