#pragma once

// A GEMM of few rows, whose time is that of reading the weight. In each block, one warp loads the operands; one or two
// warpgroups multiply, with the weight as the MMA's wide operand; and up to eight warps prepare the epilogue's operands
// while they wait for the sums. A weight of few tiles is also split along K, so that every SM has a part. The exact
// form is never split and takes any number of rows, so each sum is one chain of the same instruction.

#include "kernels/cuda/all_reduce.cuh"
#include "kernels/cuda/common/split_k_workspace.cuh"
#include "kernels/cuda/gemm/epilogue.cuh"
#include "kernels/cuda/gemm/gemm_pipeline.cuh"

namespace rankwise::cuda::streaming_gemm {

enum NamedBarrier { kSumsReady = 2, kSumsConsumed };

/// With several splits, each block has only one tile.
template <class Config>
struct Params {
  Config pipeline;
  uint4* workspace;
  bool rounds_sums;  ///< To T before the epilogue, as the tiled GEMM does.
  DeviceEpilogue epilogue;
  PeerGroup peers;
};

template <class T, class Pipeline>
class Block {
 public:
  using Config = Pipeline::Config;
  static constexpr bool kBands = Pipeline::kHasBands;
  static constexpr int kTokens = Pipeline::kTokenCount;
  static constexpr int kEpilogueThreads = Pipeline::kEpilogueWarps * kWarpSize;
  static constexpr int kTileRows = Pipeline::kTileRows;
  static constexpr int kComputeThreads = kEpilogueThreads + Pipeline::kMmaThreads;
  static constexpr int kThreads = kComputeThreads + kWarpSize;
  static constexpr int kSumsStride = kTileRows + 4;  // The padding avoids bank conflicts.
  static constexpr int kPacketsPerSplit = kTokens * kSumsStride / 4;
  static_assert(kBands || kPacketsPerSplit <= kSplitKPacketsPerSm);

  /// Follows the ring of stages in shared memory.
  struct Shared {
    alignas(16) float sums[kTokens * kSumsStride];
    PipelineBarriers barriers;
    unsigned all_reduce_buffer;
  };

  __device__ Block(const Params<Config>& params, const TmaDescriptors& descriptors, std::byte* memory)
      : params_(params),
        config_(params.pipeline),
        shared_(*reinterpret_cast<Shared*>(memory + config_.stage_count * Pipeline::get_stage_bytes(config_))),
        pipeline_(config_, descriptors, memory, shared_.barriers, get_split() * config_.steps_per_split,
                  min(config_.step_count, (get_split() + 1) * config_.steps_per_split)) {}

  __device__ void run() {
    launch_dependent_grid();
    const int warp = get_warp_index();
    if (warp == kComputeThreads / kWarpSize) pipeline_.initialize();
    if (warp == 0) prefetch_parameter(params_);
    __syncthreads();
    if (warp < kEpilogueThreads / kWarpSize) return finish_tiles();
    if (warp < kComputeThreads / kWarpSize) return multiply_tiles(warp - kEpilogueThreads / kWarpSize);
    pipeline_.load_stages();
  }

 private:
  using Sums = float[kTokens / 2];
  /// A task is four adjacent sums of one token.
  static constexpr unsigned kTasksPerToken = kTileRows / 4;

  __device__ static int get_first_tile() { return Pipeline::get_first_tile(); }
  __device__ static int get_split() { return static_cast<int>(blockIdx.y); }
  __device__ static int get_split_count() { return kBands ? 1 : static_cast<int>(gridDim.y); }

  /// Returns one split's partial sums of the tile, laid out as `Shared::sums`.
  __device__ uint4* get_partial_sums(int split) const {
    return params_.workspace + (get_first_tile() * get_split_count() + split) * kPacketsPerSplit;
  }

  __device__ void multiply_tiles(int warp) {
    const int lane_token_count = pipeline_.get_token_count() - get_lane_index() % 4 * 2;
    const int lane_offset = get_lane_index() % 4 * 2 * kSumsStride + warp * 16 + get_lane_index() / 4;
    float* const final_sums = shared_.sums + lane_offset;
    float* const partial_sums = reinterpret_cast<float*>(get_partial_sums(get_split())) + lane_offset;
    pipeline_.wait_for_input();

    RingPosition ring;
    for (int tile = get_first_tile(); tile < config_.tile_count; tile += Pipeline::get_tile_stride()) {
      Sums sums = {};
      pipeline_.multiply_tile(sums, warp, tile, ring);

      if (tile != get_first_tile()) sync_named_barrier(kSumsConsumed, kComputeThreads);
      const auto for_each_sum = [&](auto write) {
#pragma unroll
        for (int i = 0; i < std::extent_v<Sums>; ++i) {
          const int token = i / 4 * 8 + i % 2;
          if (token < lane_token_count) write(token * kSumsStride + i / 2 % 2 * 8, sums[i]);
        }
      };
      if (get_split_count() == 1) {
        for_each_sum([&](int offset, float sum) { final_sums[offset] = sum; });
      } else {
        for_each_sum([&](int offset, float sum) { store_partial(partial_sums + offset, sum); });
      }
      arrive_named_barrier(kSumsReady, kComputeThreads);
    }
  }

  /// A tile's tasks are divided among its splits, and a lane group sums each task's partial sums.
  __device__ void finish_tiles() {
    const int task_count = pipeline_.get_token_count() * kTasksPerToken;
    const int tasks_per_split = ceil_div(task_count, get_split_count());
    const int first_task = get_split() * tasks_per_split;
    const int end_task = min(task_count, first_task + tasks_per_split);
    const int group_log2 = get_lane_group_log2(get_split_count());
    const int first_split = static_cast<int>(threadIdx.x & ((1 << group_log2) - 1)) * kSplitsPerLane;
    const bool is_reduced = !kBands && params_.peers.size > 0;
    wait_for_grid_dependency();
    if (is_reduced && threadIdx.x == 0) shared_.all_reduce_buffer = AllReduceRound::acquire_buffer(params_.peers);

    for (int tile = get_first_tile(); tile < config_.tile_count; tile += Pipeline::get_tile_stride()) {
      if (tile != get_first_tile()) arrive_named_barrier(kSumsConsumed, kComputeThreads);
      int base_task = first_task;
#pragma unroll 1
      do {
        const unsigned task = base_task + (threadIdx.x >> group_log2);
        const unsigned token = task / kTasksPerToken;
        const unsigned column = task % kTasksPerToken * 4;
        const unsigned offset = token * kSumsStride + column;
        DeviceEpilogue::Operands<4> operands;
        if (task < end_task && first_split == 0) {
          operands = epilogue_.prepare<T, 4>(pipeline_.get_first_token() + token, tile * kTileRows + column);
        }
        uint4* const partial_sums = get_partial_sums(first_split) + offset / 4;
        if (base_task == first_task) sync_named_barrier(kSumsReady, kComputeThreads);
        base_task += kEpilogueThreads >> group_log2;
        Floats<4> y = {};
        if (get_split_count() > 1) {
          y = add_splits(partial_sums, task < end_task ? get_split_count() - first_split : 0, group_log2);
        } else if (task < end_task) {
          y = load<4>(shared_.sums + offset);
          if (params_.rounds_sums) y = pack_values<T>(y).unpack();
        }
        if (!is_reduced) {
          epilogue_.finish<T>(operands, y);
        } else if (operands.target != nullptr) {
          get_round().template send_values<T>(get_packet_index(token, tile * kTileRows + column), y);
        }
      } while (base_task < end_task);
      if (is_reduced) receive_tile(tile, first_task, end_task);
    }
  }

  __device__ AllReduceRound get_round() const { return {params_.peers, shared_.all_reduce_buffer}; }
  __device__ unsigned get_packet_index(unsigned token, unsigned column) const {
    return (token * epilogue_.get_width() + column) / 4;
  }

  __device__ void receive_tile(int tile, int first_task, int end_task) const {
#pragma unroll 1
    for (unsigned task = first_task + threadIdx.x; task < end_task; task += kEpilogueThreads) {
      const unsigned token = task / kTasksPerToken;
      const unsigned column = tile * kTileRows + task % kTasksPerToken * 4;
      if (column >= epilogue_.get_width()) continue;
      T* const target = epilogue_.get_output().template get_row<T>(token) + column;
      store(target, get_round().template receive_sums<T>(get_packet_index(token, column)));
    }
  }

  __device__ static Floats<4> add_splits(uint4* partial_sums, int split_count, int group_log2) {
    float4 parts[kSplitsPerLane];
    load_partials(partial_sums, kPacketsPerSplit, split_count, float4{}, parts);
    Floats<4> y;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto get_part = [&](int split) { return reinterpret_cast<const float*>(&parts[split])[i]; };
      y.values[i] = (get_part(0) + get_part(1)) + (get_part(2) + get_part(3));
    }
#pragma unroll 1
    for (int bit = 0; bit < group_log2; ++bit) {
#pragma unroll
      for (int i = 0; i < 4; ++i) y.values[i] += __shfl_xor_sync(kAllLanes, y.values[i], 1 << bit);
    }
    return y;
  }

  const Params<Config>& params_;
  const DeviceEpilogue& epilogue_ = params_.epilogue;
  const Config& config_;
  Shared& shared_;
  Pipeline pipeline_;
};

template <class T, class Pipeline>
__global__ void __launch_bounds__(Block<T, Pipeline>::kThreads, Pipeline::kSharesSm ? 2 : 1)
    streaming_gemm_kernel(const __grid_constant__ Params<typename Pipeline::Config> params,
                          const __grid_constant__ TmaDescriptors descriptors) {
  if constexpr (!Pipeline::kNeedsHopper || kCompilingForHopper) {
    Block<T, Pipeline>(params, descriptors, get_dynamic_shared_memory()).run();
  }
}

/// The shared memory of a block, apart from its ring.
template <class T, class Pipeline>
inline constexpr int kExtraBytes = sizeof(typename Block<T, Pipeline>::Shared);

template <class T, class Pipeline>
void launch_blocks(CudaStream& stream, const LinearOp& op, const typename Pipeline::Config& config, bool exact,
                   const PeerGroup& peers) {
  const DeviceEpilogue epilogue(op);
  launch(stream, streaming_gemm_kernel<T, Pipeline>,
         {Pipeline::get_grid(stream.get_properties(), config), Block<T, Pipeline>::kThreads,
          config.stage_count * Pipeline::get_stage_bytes(config) + kExtraBytes<T, Pipeline>},
         {config, stream.get_split_k_workspace(), exact && epilogue.get_output().type != DType::f32, epilogue, peers},
         Pipeline::make_descriptors(config));
}

}  // namespace rankwise::cuda::streaming_gemm
