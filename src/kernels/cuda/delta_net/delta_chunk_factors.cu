// Computes `ChunkFactors`, with one warp for each chunk and value head.

#include "kernels/cuda/delta_net/delta_chunk.cuh"

namespace rankwise::cuda {
namespace {

constexpr int kFactorWarps = 4;
static_assert(kDeltaChunkRows == kWarpSize, "a lane stands for one token");

/// A [32, 32] product, as the accumulators of two tiles of 16 rows.
struct TokenProducts {
  float sums[2][kDeltaChunkRows / 2];
};

/// Computes K Kᵀ and Q Kᵀ. A lane loads 8 consecutive columns, which permutes both operands' summed axes alike.
template <class T>
__device__ void multiply_chunk_keys(const DeltaNetParams& params, int key_head, int lane_row, TokenProducts& keys,
                                    TokenProducts& queries) {
  constexpr int kLoadColumns = 8;
  constexpr int kRowGroupCount = kDeltaChunkRows / 8;
  using Words = Packed<T, kLoadColumns>;
  const int key_offset = params.op.shape.heads.kv_count * kChunkedKeySize;
#pragma unroll
  for (int first = 0; first < kChunkedKeySize; first += 4 * kLoadColumns) {
    Words q[kRowGroupCount]{};
    Words k[kRowGroupCount]{};
#pragma unroll
    for (int group = 0; group < kRowGroupCount; ++group) {
      const int row = __shfl_sync(kAllLanes, lane_row, 8 * group + get_lane_index() / 4);
      if (row < 0) continue;
      const T* const source =
          params.features.get_row<T>(row) + key_head * kChunkedKeySize + first + get_lane_index() % 4 * kLoadColumns;
      q[group] = load_packed<kLoadColumns>(source);
      k[group] = load_packed<kLoadColumns>(source + key_offset);
    }
#pragma unroll
    for (int w = 0; w < 4; w += 2) {
#pragma unroll
      for (int tile = 0; tile < 2; ++tile) {
        const auto make_fragment = [&](const Words* rows) {
          return Fragment{{rows[0].words[w], rows[1].words[w], rows[0].words[w + 1], rows[1].words[w + 1]}};
        };
#pragma unroll
        for (int group = 0; group < 2 * (tile + 1); ++group) {  // Only the lower triangle is used.
          multiply_add<T>(keys.sums[tile] + 4 * group, make_fragment(k + 2 * tile), k[group].words[w],
                          k[group].words[w + 1]);
          multiply_add<T>(queries.sums[tile] + 4 * group, make_fragment(q + 2 * tile), k[group].words[w],
                          k[group].words[w + 1]);
        }
      }
    }
  }
}

/// The grid is [chunk slots, groups of value heads].
template <class T>
__global__ void __launch_bounds__(kFactorWarps* kWarpSize)
    chunk_factors_kernel(const __grid_constant__ DeltaNetParams params) {
  constexpr int kSystemStride = kDeltaChunkRows + 4;
  __shared__ Floats<kDeltaChunkRows * kSystemStride> systems[kFactorWarps];
  chain_grid_dependency();
  const Batch& batch = params.op.batch;
  const Heads& heads = params.op.shape.heads;
  const auto slot = static_cast<int>(blockIdx.x);
  int sequence_index = batch.sequence_count - batch.decode_count - 1;
  while (sequence_index > 0 && SequenceChunks(batch, sequence_index).first_slot > slot) --sequence_index;
  const SequenceChunks chunks(batch, sequence_index);
  const int chunk = slot - chunks.first_slot;
  const int head = static_cast<int>(blockIdx.y) * kFactorWarps + get_warp_index();
  if (chunk < 0 || chunk >= chunks.get_count() || head >= heads.query_count) return;
  if (!params.is_chunked(chunks.sequence)) return;

  const int lane = get_lane_index();
  const int row = chunks.get_row(chunk, lane);
  const DeltaGate gate = row < 0 ? DeltaGate{} : params.gates[Index{row} * heads.query_count + head];
  float log_decay = gate.log_decay;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const float earlier = __shfl_up_sync(kAllLanes, log_decay, distance);
    if (lane >= distance) log_decay += earlier;
  }
  ChunkFactors<T>& factors = chunks.get_factors<T>(params, chunk, head);
  factors.state_decays[lane] = expf(log_decay);
  factors.final_decays[lane] = expf(__shfl_sync(kAllLanes, log_decay, kWarpSize - 1) - log_decay);

  TokenProducts keys{};
  TokenProducts queries{};
  multiply_chunk_keys<T>(params, heads.get_kv_head(head), row, keys, queries);
  float* const system = systems[get_warp_index()].values;
#pragma unroll
  for (int tile = 0; tile < 2; ++tile) {
#pragma unroll
    for (int i = 0; i < kDeltaChunkRows / 2; ++i) {
      const int later = 16 * tile + get_accumulator_row(i);
      const int earlier = get_accumulator_column(i);
      const float difference = __shfl_sync(kAllLanes, log_decay, later) - __shfl_sync(kAllLanes, log_decay, earlier);
      const float decay = earlier <= later ? __expf(difference) : 0;
      system[later * kSystemStride + earlier] = __shfl_sync(kAllLanes, gate.beta, later) * decay * keys.sums[tile][i];
      factors.scores[later][earlier] = static_cast<T>(decay * queries.sums[tile][i]);
    }
  }
  __syncwarp();

  // Forward substitution, with one column of the solution in each lane.
  float solution[kDeltaChunkRows];
#pragma unroll
  for (int i = 0; i < kDeltaChunkRows; ++i) {
    solution[i] = i == lane ? gate.beta : 0;
#pragma unroll
    for (int j = 0; j < i; ++j) solution[i] = fmaf(-system[i * kSystemStride + j], solution[j], solution[i]);
    factors.solution[i][lane] = static_cast<T>(solution[i]);
  }
}

}  // namespace

void compute_chunk_factors(CudaStream& stream, const DeltaNetParams& params) {
  const dim3 blocks(SequenceChunks::get_slot_count(params.op),
                    ceil_div(params.op.shape.heads.query_count, kFactorWarps));
  dispatch_half_type(params.features.type, [&]<class T>(T) {
    launch(stream, chunk_factors_kernel<T>, {blocks, kFactorWarps * kWarpSize}, params);
  });
}

}  // namespace rankwise::cuda
