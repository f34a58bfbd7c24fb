// Kernels over rows of logits. Most spread a row over several blocks, since there are often very few rows.

#include <cub/block/block_scan.cuh>

#include "kernels/cuda/common/split_k_workspace.cuh"

namespace rankwise::cuda {
namespace {

constexpr int kThreads = 512;
using Word = unsigned long long;

/// Calls `visit(logit, token)` for this thread's logits of row blockIdx.x.
template <class Visit>
__device__ void for_each_logit(const LogitSlice& logits, const Visit& visit) {
  const float* const row = logits.values.get_row<float>(blockIdx.x);
  const auto columns = static_cast<int>(logits.values.column_count);
#pragma unroll 2
  for (int column = 4 * static_cast<int>(blockIdx.y * kThreads + threadIdx.x); column < columns;
       column += 4 * kThreads * static_cast<int>(gridDim.y)) {
    const Floats<4> vector = load<4>(row + column);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (column + i < columns) visit(vector.values[i], logits.first_token + column + i);
    }
  }
}

/// Returns a [rows, splits] grid with at most one block per multiprocessor, or one block per row if that is more.
Grid make_row_grid(const CudaStream& stream, const Matrix& logits) {
  const Index max_split_count = ceil_div(std::max<Index>(1, logits.column_count), 4 * kThreads);
  return {dim3(logits.row_count,
               std::clamp<Index>(get_max_split_count(stream.get_properties()) / logits.row_count, 1, max_split_count)),
          kThreads};
}

__global__ void __launch_bounds__(kThreads) penalty_kernel(PenalizeOp op) {
  chain_grid_dependency();
  const Index row = blockIdx.x;
  bool has_record = false;
  for (auto i = static_cast<int>(threadIdx.x); i < op.penalties[row].record_count; i += kThreads) {
    has_record |= op.apply(row, op.get_record(row, i));
  }
  if (__syncthreads_or(has_record) == 0 && threadIdx.x == 0) op.apply(row, {op.get_uncounted_token(row)});
}

__global__ void __launch_bounds__(kThreads) mask_kernel(MaskLogitsOp op) {
  chain_grid_dependency();
  const std::uint32_t* const mask = op.find_mask(blockIdx.x);
  if (mask == nullptr) return;
  auto* const row = op.logits.values.get_row<float>(blockIdx.x);
  for (unsigned column = blockIdx.y * kThreads + threadIdx.x; column < op.logits.values.column_count;
       column += kThreads * gridDim.y) {
    const unsigned token = op.logits.first_token + column;
    if ((mask[token / kMaskWordBits] >> token % kMaskWordBits & 1) == 0) row[column] = MaskLogitsOp::kMaskedLogit;
  }
}

__global__ void __launch_bounds__(kThreads) sample_kernel(SampleOp op, uint4* workspace) {
  __shared__ Word slots[kThreads / kWarpSize];
  chain_grid_dependency();
  const SamplingState state = op.states != nullptr ? op.states[blockIdx.x] : SamplingState{};
  const float max_logit = op.states != nullptr ? unpack_score(op.argmax[blockIdx.x]) : 0;
  Word best = 0;
  for_each_logit(op.logits, [&](float logit, Token token) {
    best = max(best, Word{pack_gumbel_score(state, logit, max_logit, token)});
  });
  best = reduce_threads(best, Max{}, slots, kThreads);

  if (gridDim.y > 1) {
    // The packed value is sent as a score and a token, neither of which can equal the empty-slot sentinel.
    const auto split_count = static_cast<int>(gridDim.y);
    uint4* const packets = workspace + blockIdx.x * split_count;
    if (threadIdx.x == 0) {
      store_partial(packets + blockIdx.y,
                    {unpack_score(best), __int_as_float(unpack_token(best)), best != 0 ? 1.0F : 0.0F, 0});
    }
    if (blockIdx.y > 0 || threadIdx.x >= kWarpSize) return;
    float4 received[kSplitsPerLane];
    load_partials(packets + get_lane_index() * kSplitsPerLane, 1, split_count - get_lane_index() * kSplitsPerLane,
                  float4{}, received);
    for (const float4& packet : received) {
      best = max(best, Word{packet.z != 0 ? pack_argmax(packet.x, __float_as_int(packet.y)) : 0});
    }
    best = reduce_lanes(best, Max{});
  }
  if (threadIdx.x == 0) op.samples[blockIdx.x] = best;
}

__global__ void __launch_bounds__(kThreads) histogram_kernel(HistogramOp op) {
  __shared__ Word bins[kBinCount];
  for (unsigned bin = threadIdx.x; bin < kBinCount; bin += kThreads) bins[bin] = 0;
  chain_grid_dependency();
  const SamplingState state = op.states[blockIdx.x];
  if (!state.uses_filter(op.filter)) return;
  const float max_logit = unpack_score(op.argmax[blockIdx.x]);
  __syncthreads();
  for_each_logit(op.logits, [&](float logit, Token /*token*/) {
    const std::uint32_t gap = state.get_logit_gap(logit, max_logit);
    const int bin = state.find_bin(gap, op.level);
    const Word weight = bin < 0 ? 0 : get_histogram_weight(op.filter, gap);
    if (weight != 0) atomicAdd(&bins[bin], weight);
  });
  __syncthreads();
  for (unsigned bin = threadIdx.x; bin < kBinCount; bin += kThreads) {
    if (bins[bin] == 0) continue;
    atomicAdd(reinterpret_cast<Word*>(op.histograms) + Index{blockIdx.x} * kBinCount + bin, bins[bin]);
  }
}

__global__ void __launch_bounds__(kThreads) threshold_kernel(SelectThresholdOp op) {
  constexpr int kPerThread = kBinCount / kThreads;
  using Scan = cub::BlockScan<Word, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  chain_grid_dependency();
  SamplingState state = op.states[blockIdx.x];
  if (!state.uses_filter(op.filter)) return;
  const int first = static_cast<int>(threadIdx.x) * kPerThread;
  std::uint64_t* const bins = op.histograms + Index{blockIdx.x} * kBinCount + first;
  Word weights[kPerThread];
  Word prefix_sums[kPerThread];
  Word total = 0;
  for (int i = 0; i < kPerThread; ++i) weights[i] = std::exchange(bins[i], 0);
  Scan(storage).ExclusiveSum(weights, prefix_sums, total);
  const Word target = state.get_target_weight(op.filter, op.level, total);
  for (int i = 0; i < kPerThread; ++i) {
    if (prefix_sums[i] >= target || prefix_sums[i] + weights[i] < target) continue;
    state.set_threshold_bin(first + i, target - prefix_sums[i], op.level);
    op.states[blockIdx.x] = state;
  }
}

/// Writes the block's `count` largest candidates to `output` in descending order, followed by zeros. Nonzero candidates
/// are distinct. `for_each_candidate(visit)` enumerates this thread's candidates, whose maximum is `thread_max`.
///
/// The `count`th largest element of any subset is a lower bound for the result. The first subset is the maxima of 32
/// thread groups, which typically leaves about 30 candidates to collect and rank. If more than `kThreads` remain, those
/// that were collected form the next subset.
template <class ForEachCandidate>
__device__ void select_top_k(const ForEachCandidate& for_each_candidate, Word thread_max, unsigned count,
                             PackedArgmax* output) {
  constexpr unsigned kGroupSize = 16;
  __shared__ Word subset[kThreads];
  __shared__ Word top_k[kMaxTopLogprobs];
  __shared__ unsigned collected_count;
  const Word group_max = reduce_lanes<kGroupSize>(thread_max, Max{});
  if (threadIdx.x % kGroupSize == 0) subset[threadIdx.x / kGroupSize] = group_max;
  if (threadIdx.x < kMaxTopLogprobs) top_k[threadIdx.x] = 0;

  unsigned subset_size = kThreads / kGroupSize;
  for (bool is_complete = false; count > 0;) {
    __syncthreads();
    if (const Word candidate = threadIdx.x < subset_size ? subset[threadIdx.x] : 0; candidate != 0) {
      unsigned larger_count = 0;
      for (unsigned i = 0; i < subset_size; ++i) larger_count += subset[i] > candidate ? 1 : 0;
      if (larger_count < count) top_k[larger_count] = candidate;
    }
    if (threadIdx.x == 0) collected_count = 0;
    __syncthreads();
    if (is_complete) break;

    const Word threshold = max(top_k[count - 1], Word{1});
    if (thread_max >= threshold) {
      for_each_candidate([&](Word candidate) {
        if (candidate < threshold) return;
        const unsigned index = atomicAdd(&collected_count, 1U);
        if (index < kThreads) subset[index] = candidate;
      });
    }
    __syncthreads();
    is_complete = collected_count <= kThreads;
    subset_size = is_complete ? collected_count : kThreads;
  }
  if (threadIdx.x < kMaxTopLogprobs) output[threadIdx.x] = top_k[threadIdx.x];
}

/// Combines the block's values into `output`. The last two arguments are those of `select_top_k`.
template <class ForEachCandidate>
__device__ void write_logprobs(const LogprobsOp& op, PartialLogprobs& output, Word exp_sum,
                               const ForEachCandidate& for_each_candidate, Word thread_max) {
  __shared__ Word slots[kThreads / kWarpSize];
  exp_sum = reduce_threads(exp_sum, Sum{}, slots, kThreads);
  select_top_k(for_each_candidate, thread_max, op.top_counts[blockIdx.x], output.top_logits.data());
  if (threadIdx.x == 0) output.exp_sum = exp_sum;
}

/// Writes one `PartialLogprobs` for each block of the [rows, splits] grid.
__global__ void __launch_bounds__(kThreads) logprobs_kernel(LogprobsOp op, PartialLogprobs* splits) {
  chain_grid_dependency();
  const float max_logit = unpack_score(op.argmax[blockIdx.x]);
  if (blockIdx.y == 0 && threadIdx.x == kThreads - 1) {
    op.output[blockIdx.x].target_logit = op.get_target_logit(blockIdx.x);
    op.output[blockIdx.x].max_logit = max_logit;
  }
  const bool is_finite = std::isfinite(max_logit);
  Word exp_sum = 0;
  Word thread_max = 0;
  for_each_logit(op.logits, [&](float logit, Token token) {
    // NOLINTNEXTLINE(bugprone-incorrect-roundings): the term is not negative.
    if (is_finite) exp_sum += static_cast<Word>(expf(logit - max_logit) * kFixedPointExpScale + 0.5F);
    thread_max = max(thread_max, Word{pack_logit(logit, token)});
  });
  const auto for_each_candidate = [&](const auto& visit) {
    for_each_logit(op.logits, [&](float logit, Token token) { visit(pack_logit(logit, token)); });
  };
  write_logprobs(op, splits[blockIdx.x * gridDim.y + blockIdx.y], exp_sum, for_each_candidate, thread_max);
}

/// Merges `splits`, which is [rows, split_count], into `op.output`. Each row has one block.
__global__ void __launch_bounds__(kThreads)
    merge_logprobs_kernel(LogprobsOp op, const PartialLogprobs* splits, unsigned split_count) {
  chain_grid_dependency();
  splits += blockIdx.x * split_count;
  const auto for_each_candidate = [&](const auto& visit) {
    for (unsigned i = threadIdx.x; i < split_count * kMaxTopLogprobs; i += kThreads) {
      visit(splits[i / kMaxTopLogprobs].top_logits.data()[i % kMaxTopLogprobs]);
    }
  };
  Word exp_sum = 0;
  for (unsigned i = threadIdx.x; i < split_count; i += kThreads) exp_sum += splits[i].exp_sum;
  Word thread_max = 0;
  for_each_candidate([&](Word candidate) { thread_max = max(thread_max, candidate); });
  write_logprobs(op, op.output[blockIdx.x], exp_sum, for_each_candidate, thread_max);
}

}  // namespace

void apply_penalties(CudaStream& stream, const PenalizeOp& op) {
  launch(stream, penalty_kernel, {dim3(op.logits.values.row_count), kThreads}, op);
}

void mask_logits(CudaStream& stream, const MaskLogitsOp& op) {
  launch(stream, mask_kernel, make_row_grid(stream, op.logits.values), op);
}

void sample_tokens(CudaStream& stream, const SampleOp& op) {
  launch(stream, sample_kernel, make_row_grid(stream, op.logits.values), op, stream.get_split_k_workspace());
}

void build_histograms(CudaStream& stream, const HistogramOp& op) {
  launch(stream, histogram_kernel, make_row_grid(stream, op.logits.values), op);
}

void select_thresholds(CudaStream& stream, const SelectThresholdOp& op) {
  launch(stream, threshold_kernel, {dim3(op.row_count), kThreads}, op);
}

void compute_logprobs(CudaStream& stream, const LogprobsOp& op) {
  const Grid grid = make_row_grid(stream, op.logits.values);
  const unsigned split_count = grid.blocks.y;
  if (split_count == 1) return launch(stream, logprobs_kernel, grid, op, op.output);
  const Index scratch_bytes = op.logits.values.row_count * split_count * Index{sizeof(PartialLogprobs)};
  auto* const splits = reinterpret_cast<PartialLogprobs*>(stream.get_scratch(scratch_bytes));
  launch(stream, logprobs_kernel, grid, op, splits);
  launch(stream, merge_logprobs_kernel, {dim3(grid.blocks.x), kThreads}, op, splits, split_count);
}

}  // namespace rankwise::cuda
