// The parts of Gated DeltaNet that are parallel over tokens: the convolution, the gated norm and the history.

#include "kernels/cuda/delta_net/delta_net.cuh"

namespace rankwise::cuda {
namespace {

constexpr int kDeltaWarps = 8;
constexpr int kDeltaThreads = kDeltaWarps * kWarpSize;
constexpr int kChannelsPerLane = kMaxDeltaNetHeadSize / kWarpSize;

__device__ float compute_delta_sigmoid(float x) { return 1 / (1 + expf(-x)); }

/// Returns a column of a token's [Q|K|V|B|A] from the step, or if it precedes the step, from the source's history.
template <class T>
__device__ float read_delta_input(const GatedDeltaNetOp& op, const SequenceRows& sequence, int position, int column) {
  const int row = position - sequence.get_position(0);
  if (row < sequence.first_row) {
    return position < 0 ? 0 : *op.get_history(op.get_table(sequence).get_source(), position, column);
  }
  const int gate_column = column - op.shape.get_channel_count();
  return gate_column < 0 ? static_cast<float>(op.inputs.get_row<T>(row)[column])
                         : op.gates.get_row<float>(row)[gate_column];
}

/// Returns the convolution of one channel. The taps are loaded in groups, so that their latencies overlap.
template <class T>
__device__ float convolve_channel(const GatedDeltaNetOp& op, const SequenceRows& sequence, int position, int column) {
  constexpr int kTapsPerGroup = 4;
  const int kernel_size = op.shape.kernel_size;
  const int channel_count = op.shape.get_channel_count();
  const int first_position = position + 1 - kernel_size;
  const int first_row = first_position - sequence.get_position(0);
  float sum = 0;
  if (kernel_size == kTapsPerGroup && first_row >= sequence.first_row) {
    const T* const inputs = op.inputs.get_row<T>(first_row) + column;
#pragma unroll
    for (int tap = 0; tap < kTapsPerGroup; ++tap) {
      sum = fmaf(static_cast<float>(inputs[tap * op.inputs.stride]), op.convolution[tap * channel_count + column], sum);
    }
    return sum;
  }
#pragma unroll kTapsPerGroup
  for (int tap = 0; tap < kernel_size; ++tap) {
    sum = fmaf(read_delta_input<T>(op, sequence, first_position + tap, column),
               op.convolution[tap * channel_count + column], sum);
  }
  return sum;
}

/// The grid is [rows of `features`, groups of heads]. A warp computes one head of [q|k|v], and a value head's gate.
template <class T>
__global__ void __launch_bounds__(kDeltaThreads) delta_features_kernel(const __grid_constant__ DeltaNetParams params) {
  chain_grid_dependency();
  const GatedDeltaNetOp& op = params.op;
  const Heads& heads = op.shape.heads;
  const int head = static_cast<int>(blockIdx.y) * kDeltaWarps + get_warp_index();
  const auto row = static_cast<int>(blockIdx.x);
  const int replay_row = row - static_cast<int>(op.inputs.row_count);
  const SequenceRows sequence =
      replay_row < 0 ? op.batch.get_sequence(row) : op.batch.sequences[replay_row / op.states.max_draft_length];
  if (sequence.length == 0 || head >= op.shape.get_convolved_head_count()) return;
  const int position =
      sequence.get_position(replay_row < 0 ? row : sequence.first_row - 1 - replay_row % op.states.max_draft_length);
  if (replay_row >= 0 && position < op.get_table(sequence).get_source().length) return;

  const Range channels = op.shape.get_channels(head);
  float values[kChannelsPerLane];
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kChannelsPerLane; ++i) {
    const int column = static_cast<int>(channels.begin) + i * kWarpSize + get_lane_index();
    values[i] = column < channels.end ? convolve_channel<T>(op, sequence, position, column) : 0;
  }
#pragma unroll
  for (int i = 0; i < kChannelsPerLane; ++i) {
    if (i * kWarpSize < channels.size()) values[i] *= compute_delta_sigmoid(values[i]);
    squares = fmaf(values[i], values[i], squares);
  }
  const int value_head = head - 2 * heads.kv_count;
  float scale = value_head < 0 ? rsqrtf(reduce_lanes(squares, Sum{}) + kL2NormEpsilon) : 1;
  if (head < heads.kv_count) scale *= rsqrtf(static_cast<float>(heads.key_size));
  const Range padded_channels = op.shape.get_padded_channels(head);
#pragma unroll
  for (int i = 0; i < kChannelsPerLane; ++i) {
    const Index column = padded_channels.begin + i * kWarpSize + get_lane_index();
    if (column < padded_channels.end) params.features.get_row<T>(row)[column] = static_cast<T>(values[i] * scale);
  }

  if (value_head < 0 || get_lane_index() > 0) return;
  const int beta_column = op.shape.get_channel_count() + value_head;
  const float x =
      read_delta_input<T>(op, sequence, position, beta_column + heads.query_count) + op.decay_biases[value_head];
  params.gates[Index{row} * heads.query_count + value_head] = {
      compute_delta_sigmoid(read_delta_input<T>(op, sequence, position, beta_column)),
      -op.decay_rates[value_head] * (max(x, 0.0F) + log1pf(expf(-fabsf(x))))};
}

/// A warp's lanes call this together.
template <class T>
__device__ void normalize_delta_head(const GatedDeltaNetOp& op, int row, int head) {
  const int size = op.shape.heads.value_size;
  T* const output = op.output.get_row<T>(row) + head * size;
  const T* const gates = op.inputs.get_row<T>(row) + op.shape.get_channel_count() + head * size;
  float values[kChannelsPerLane];
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kChannelsPerLane; ++i) {
    const int column = i * kWarpSize + get_lane_index();
    if (column >= size) continue;
    const auto value = static_cast<float>(output[column]);
    const auto gate = static_cast<float>(gates[column]);
    squares = fmaf(value, value, squares);
    values[i] = value * op.norm_weight[column] * gate * compute_delta_sigmoid(gate);
  }
  const float scale = rsqrtf(reduce_lanes(squares, Sum{}) / static_cast<float>(size) + op.epsilon);
#pragma unroll
  for (int i = 0; i < kChannelsPerLane; ++i) {
    const int column = i * kWarpSize + get_lane_index();
    if (column < size) output[column] = static_cast<T>(values[i] * scale);
  }
}

/// One thread writes a column for every target, so it has read the source's values before it overwrites them.
template <class T>
__device__ void write_delta_history(const GatedDeltaNetOp& op, const SequenceRows& sequence, int column) {
  const StateTable table = op.get_table(sequence);
  for (int index = 0; index < table.get_target_count(); ++index) {
    const StatePages target = table.get_target(index);
    Range positions = op.get_retained_positions(sequence, index);
    if (target.pages[0] == table.get_source().pages[0]) {
      positions.begin = max(positions.begin, Index{sequence.get_position(sequence.first_row)});
    }
    for (auto position = static_cast<int>(positions.begin); position < positions.end; ++position) {
      *op.get_history(target, position, column) = read_delta_input<T>(op, sequence, position, column);
    }
  }
}

/// The first `norm_block_count` blocks normalize one head of one row in each warp. The others write the histories.
template <class T>
__global__ void __launch_bounds__(kDeltaThreads)
    delta_results_kernel(const __grid_constant__ GatedDeltaNetOp op, int norm_block_count) {
  chain_grid_dependency();
  const auto block = static_cast<int>(blockIdx.x);
  if (block < norm_block_count) {
    const int index = block * kDeltaWarps + get_warp_index();
    const int row = index / op.shape.heads.query_count;
    if (row >= op.output.row_count || (row < op.batch.decode_count && op.batch.sequences[row].length == 0)) return;
    return normalize_delta_head<T>(op, row, index % op.shape.heads.query_count);
  }
  const int blocks_per_sequence = ceil_div(op.shape.get_history_width(), kDeltaThreads);
  const SequenceRows sequence = op.batch.sequences[(block - norm_block_count) / blocks_per_sequence];
  const int column = (block - norm_block_count) % blocks_per_sequence * kDeltaThreads + static_cast<int>(threadIdx.x);
  if (sequence.length > 0 && column < op.shape.get_history_width()) write_delta_history<T>(op, sequence, column);
}

}  // namespace

void launch_gated_delta_net(CudaStream& stream, const GatedDeltaNetOp& op, bool is_exact) {
  const Index head_count = op.shape.heads.query_count;
  const Index row_count = op.inputs.row_count + Index{op.batch.sequence_count} * op.states.max_draft_length;
  const Index width = op.shape.get_padded_channel_count();
  DeltaNetParams params{op, {nullptr, op.inputs.type, row_count, width, width}};
  const Index chunk_bytes = is_exact ? 0 : get_delta_chunk_bytes(op);
  std::byte* const scratch = stream.get_scratch(chunk_bytes + params.features.get_byte_count() +
                                                row_count * head_count * Index{sizeof(DeltaGate)});
  if (chunk_bytes > 0) params.chunks = scratch;
  params.features.data = scratch + chunk_bytes;
  params.gates = params.features.get_row<DeltaGate>(row_count);

  dispatch_type(op.inputs.type, [&]<class T>(T) {
    const dim3 blocks(row_count, ceil_div(op.shape.get_convolved_head_count(), kDeltaWarps));
    launch(stream, delta_features_kernel<T>, {blocks, kDeltaThreads}, params);
    launch_recurrent_delta_rule(stream, params);
    if (chunk_bytes > 0) launch_chunked_delta_rule(stream, params);
    const auto norm_block_count = static_cast<int>(ceil_div(op.output.row_count * head_count, kDeltaWarps));
    const int history_block_count = op.batch.sequence_count * ceil_div(op.shape.get_history_width(), kDeltaThreads);
    launch(stream, delta_results_kernel<T>, {dim3(norm_block_count + history_block_count), kDeltaThreads}, op,
           norm_block_count);
  });
}

}  // namespace rankwise::cuda
