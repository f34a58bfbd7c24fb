// The scan of the chunked gated delta rule, on tensor cores. A warp keeps the transpose of one tile of the state in its
// accumulators. Every product is transposed too, so each result is the left operand of the next, without leaving the
// warp's registers.

#include "kernels/cuda/delta_net/delta_chunk.cuh"

namespace rankwise::cuda {
namespace {

constexpr int kScanWarps = 4;
constexpr int kScanThreads = kScanWarps * kWarpSize;
constexpr int kScanColumns = kScanWarps * kStateTileColumns;
/// The accumulators per lane of a [16, tokens] and of a [16, key size] matrix.
constexpr int kTokenSumCount = kDeltaChunkRows / 2;
constexpr int kStateSumCount = kChunkedKeySize / 2;

/// One chunk's operands in shared memory.
template <class T>
struct ScanStage {
  T queries[kDeltaChunkRows][kChunkedKeySize + kDeltaRowPadding];
  T keys[kDeltaChunkRows][kChunkedKeySize + kDeltaRowPadding];
  T values[kDeltaChunkRows][kScanColumns + kDeltaRowPadding];
  ChunkFactors<T> factors;
};

/// Starts copying a chunk's rows of `features`, from `first_column` on. Positions outside the step are zero.
template <class T, int kStride>
__device__ void copy_chunk_rows(const Matrix& features, const SequenceChunks& chunks, int chunk, Index first_column,
                                T (&target)[kDeltaChunkRows][kStride]) {
  constexpr int kCopyColumns = 16 / sizeof(T);
  constexpr int kCopiesPerRow = (kStride - kDeltaRowPadding) / kCopyColumns;
#pragma unroll
  for (int first = 0; first < kDeltaChunkRows * kCopiesPerRow; first += kScanThreads) {
    const int token = (first + static_cast<int>(threadIdx.x)) / kCopiesPerRow;
    const int column = static_cast<int>(threadIdx.x) % kCopiesPerRow * kCopyColumns;
    const int row = chunks.get_row(chunk, token);
    copy_async(get_shared_address(&target[token][column]), features.get_row<T>(max(row, 0)) + first_column + column,
               row < 0 ? 0 : 16);
  }
}

template <class T>
__device__ void fill_scan_stage(const DeltaNetParams& params, const SequenceChunks& chunks, int chunk, int head,
                                int first_column, ScanStage<T>& stage) {
  const DeltaNetShape& shape = params.op.shape;
  const int key_head = shape.heads.get_kv_head(head);
  copy_chunk_rows(params.features, chunks, chunk, Index{key_head} * kChunkedKeySize, stage.queries);
  copy_chunk_rows(params.features, chunks, chunk, Index{shape.heads.kv_count + key_head} * kChunkedKeySize, stage.keys);
  copy_chunk_rows(params.features, chunks, chunk,
                  shape.get_padded_channels(2 * shape.heads.kv_count + head).begin + first_column, stage.values);
  const auto* const factors = reinterpret_cast<const std::byte*>(&chunks.get_factors<T>(params, chunk, head));
  for (unsigned offset = 16 * threadIdx.x; offset < sizeof(ChunkFactors<T>); offset += 16 * kScanThreads) {
    copy_async(get_shared_address(&stage.factors) + offset, factors + offset);
  }
}

/// sums += left rightᵀ, or if `kTransposed`, left right. `left` holds accumulators, which are rounded to T.
template <bool kTransposed, class T, int kSumCount, int kLeftCount, int kRowCount, int kStride>
__device__ void multiply_accumulators(float (&sums)[kSumCount], const float (&left)[kLeftCount],
                                      const T (&right)[kRowCount][kStride]) {
  const int lane = get_lane_index();
#pragma unroll
  for (int step = 0; step < kLeftCount / 8; ++step) {
    Fragment fragment;
#pragma unroll
    for (int w = 0; w < 4; ++w) fragment.words[w] = pack_pair<T>(left[8 * step + 2 * w], left[8 * step + 2 * w + 1]);
#pragma unroll
    for (int pair = 0; pair < kSumCount / 8; ++pair) {
      const T* const source = kTransposed ? &right[16 * step + lane % 16][16 * pair + lane / 16 * 8]
                                          : &right[16 * pair + lane % 8 + lane / 16 * 8][16 * step + lane / 8 % 2 * 8];
      const Fragment tiles = load_tiles<kTransposed>(get_shared_address(source));
      multiply_add<T>(sums + 8 * pair, fragment, tiles.words[0], tiles.words[1]);
      multiply_add<T>(sums + 8 * pair + 4, fragment, tiles.words[2], tiles.words[3]);
    }
  }
}

/// Updates `state` by one chunk, and adds the chunk's outputs to `outputs`, which is zero.
template <class T>
__device__ void scan_chunk(const ScanStage<T>& stage, float (&state)[kStateSumCount],
                           float (&outputs)[kTokenSumCount]) {
  const ChunkFactors<T>& factors = stage.factors;
  const int first_column = get_warp_index() * kStateTileColumns;
  float residuals[kTokenSumCount]{};
  multiply_accumulators<false>(residuals, state, stage.keys);
  multiply_accumulators<false>(outputs, state, stage.queries);
#pragma unroll
  for (int i = 0; i < kTokenSumCount; ++i) {
    const int token = get_accumulator_column(i);
    const auto value = static_cast<float>(stage.values[token][first_column + get_accumulator_row(i)]);
    residuals[i] = fmaf(-factors.state_decays[token], residuals[i], value);
    outputs[i] *= factors.state_decays[token];
  }
  float updates[kTokenSumCount]{};
  multiply_accumulators<false>(updates, residuals, factors.solution);
  multiply_accumulators<false>(outputs, updates, factors.scores);
#pragma unroll
  for (int i = 0; i < kTokenSumCount; ++i) updates[i] *= factors.final_decays[get_accumulator_column(i)];
  const float decay = factors.state_decays[kDeltaChunkRows - 1];
#pragma unroll
  for (float& value : state) value *= decay;
  multiply_accumulators<true>(state, updates, stage.keys);
}

/// Returns the index in a stored tile of accumulator `i` of its transpose.
__device__ int get_state_offset(int i) {
  return get_accumulator_column(i) * kStateTileColumns + get_accumulator_row(i);
}

/// The grid is [groups of tiles, sequences of several rows].
template <class T>
__global__ void __launch_bounds__(kScanThreads) delta_scan_kernel(const __grid_constant__ DeltaNetParams params) {
  chain_grid_dependency();
  const GatedDeltaNetOp& op = params.op;
  const SequenceChunks chunks(op.batch, static_cast<int>(blockIdx.y));
  if (!params.is_chunked(chunks.sequence)) return;
  auto* const stages = reinterpret_cast<ScanStage<T>*>(get_dynamic_shared_memory());
  const int block_column = static_cast<int>(blockIdx.x) * kScanColumns;
  const int head = block_column / op.shape.heads.value_size;
  const int head_column = block_column % op.shape.heads.value_size;
  const int tile = static_cast<int>(blockIdx.x) * kScanWarps + get_warp_index();
  fill_scan_stage(params, chunks, 0, head, head_column, stages[0]);

  const StateTable table = op.get_table(chunks.sequence);
  float state[kStateSumCount]{};
  if (table.get_source().length > 0) {
    const float* const source = op.states.get_tile(table.get_source(), tile);
#pragma unroll
    for (int i = 0; i < kStateSumCount; ++i) state[i] = source[get_state_offset(i)];
  }
  const int target_count = table.get_target_count();
  for (int chunk = 0, target_index = 0; chunk < chunks.get_count(); ++chunk) {
    wait_for_async_copies();
    __syncthreads();
    if (chunk + 1 < chunks.get_count()) {
      fill_scan_stage(params, chunks, chunk + 1, head, head_column, stages[(chunk + 1) % 2]);
    }
    float outputs[kTokenSumCount]{};
    scan_chunk(stages[chunk % 2], state, outputs);
#pragma unroll
    for (int i = 0; i < kTokenSumCount; ++i) {
      const int row = chunks.get_row(chunk, get_accumulator_column(i));
      if (row < 0) continue;
      op.output.get_row<T>(row)[tile * kStateTileColumns + get_accumulator_row(i)] = static_cast<T>(outputs[i]);
    }
    const int end = chunks.get_first_position(chunk + 1);
    for (; target_index < target_count && table.get_target(target_index).length <= end; ++target_index) {
      float* const target = op.states.get_tile(table.get_target(target_index), tile);
#pragma unroll
      for (int i = 0; i < kStateSumCount; ++i) target[get_state_offset(i)] = state[i];
    }
  }
}

}  // namespace

Index get_delta_chunk_bytes(const GatedDeltaNetOp& op) {
  const Heads& heads = op.shape.heads;
  const int prefill_count = op.batch.sequence_count - op.batch.decode_count;
  const Index max_row_count = op.inputs.row_count - op.batch.decode_count - (prefill_count - 1);
  const bool is_supported =
      op.inputs.type != DType::f32 && heads.key_size == kChunkedKeySize && heads.value_size % kScanColumns == 0;
  if (!is_supported || prefill_count == 0 || max_row_count < kMinChunkedRows) return 0;
  return SequenceChunks::get_slot_count(op) * heads.query_count * Index{sizeof(ChunkFactors<half>)};
}

void launch_chunked_delta_rule(CudaStream& stream, const DeltaNetParams& params) {
  compute_chunk_factors(stream, params);
  const Batch& batch = params.op.batch;
  const dim3 blocks(params.op.output.column_count / kScanColumns, batch.sequence_count - batch.decode_count);
  dispatch_half_type(params.features.type, [&]<class T>(T) {
    launch(stream, delta_scan_kernel<T>, {blocks, kScanThreads, 2 * sizeof(ScanStage<T>)}, params);
  });
}

}  // namespace rankwise::cuda
