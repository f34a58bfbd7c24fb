#pragma once

// The loading half of a memory-bound GEMM. One warp of a block keeps a ring of stages full, and starts on the weight
// while the previous kernel, which produces the input, still runs.

#include "kernels/cuda/common/mma_layout.cuh"
#include "kernels/cuda/common/tensor_map.hpp"
#include "kernels/cuda/gemm/gemm.hpp"

namespace rankwise::cuda {

inline constexpr int kMaxStreamStages = 16;
inline constexpr int kMinStepsPerSplit = 4;

/// With PDL, a decode GEMM leaves shared memory on each SM for the next kernel.
inline int get_decode_gemm_shared_bytes(const DeviceProperties& device) {
  return device.has_pdl ? device.shared_per_pair - kDecodeAttentionExtraSharedBytes : device.shared_per_block;
}

/// In shared memory.
struct PipelineBarriers {
  Barrier filled[kMaxStreamStages];
  Barrier emptied[kMaxStreamStages];
  volatile bool is_input_ready;

  /// One warp calls this, and then the block synchronizes. `reader_count` warps read each stage.
  template <bool kHopper>
  __device__ void initialize(int stage_count, int reader_count) {
    if (get_lane_index() < stage_count) {
      filled[get_lane_index()].initialize(Barrier::get_fill_arrival_count(kHopper));
      emptied[get_lane_index()].initialize(reader_count);
    }
    if (get_lane_index() == 0) is_input_ready = false;
  }
};

/// Decides when the loading warp issues each stage. Deep queues at the memory delay every other load, so on Hopper it
/// limits the stages in flight, and paces the loads that precede the input at about an SM's share of the bandwidth.
template <bool kHopper>
class WeightLoadSchedule {
 public:
  /// The limits were measured for stages with this many bytes of weights, and are scaled for others.
  static constexpr int kTunedWeightBytes = 8192;

  __device__ WeightLoadSchedule(PipelineBarriers& barriers, int stage_count, int weight_bytes = kTunedWeightBytes)
      : barriers_(barriers),
        stage_count_(stage_count),
        max_stages_in_flight_(ceil_div(kMaxStagesInFlight * kTunedWeightBytes, weight_bytes)),
        cycles_per_early_stage_(kCyclesPerEarlyStage * weight_bytes / kTunedWeightBytes),
        oldest_{stage_count - max_stages_in_flight_} {}

  /// Waits until the next load is due, and returns its stage.
  __device__ int acquire_stage() {
    if (is_first_pass_) {
      const int due = (next_.stage - 1) * cycles_per_early_stage_;
      while (kHopper && static_cast<int>(read_cycle_counter() - start_cycle_) < due && !barriers_.is_input_ready) {
      }
    } else {
      barriers_.emptied[next_.stage].wait(next_.parity ^ 1);
      if (kHopper && stage_count_ > max_stages_in_flight_) {
        barriers_.filled[oldest_.stage].wait(oldest_.parity);
        oldest_.advance(stage_count_);
      }
    }
    const int stage = next_.stage;
    next_.advance(stage_count_);
    if (next_.stage == 0) is_first_pass_ = false;
    return stage;
  }

 private:
  static constexpr int kMaxStagesInFlight = 5;
  static constexpr int kCyclesPerEarlyStage = 600;

  PipelineBarriers& barriers_;
  int stage_count_;
  int max_stages_in_flight_;
  int cycles_per_early_stage_;
  bool is_first_pass_ = true;
  unsigned start_cycle_ = read_cycle_counter();
  RingPosition next_;
  RingPosition oldest_;
};

/// Adds the product of a stage's swizzled weights, 64 rows for each of `kGroups` warpgroups, and the input rows that
/// follow them. On return, all earlier stages have been read.
template <class T, int kGroups, bool kHopper, int kSumCount>
__device__ void multiply_stage(float (&sums)[kSumCount], int warp, SharedAddress weights) {
  const SharedAddress input = weights + 64 * kGroups * kBoxRowBytes;
  if constexpr (kHopper) {
    const std::uint64_t a = make_swizzled_descriptor(weights + (kGroups == 1 ? 0 : warp / 4 * 64 * kBoxRowBytes));
    const std::uint64_t b = make_swizzled_descriptor(input);
    fence_wgmma();
#pragma unroll
    for (int k = 0; k < kBoxColumns / 16; ++k) start_wgmma<T>(sums, a + 2 * k, b + 2 * k, true);
    commit_wgmma();
    wait_for_wgmma<1>();
  } else {
    const int lane = get_lane_index();
    const int row = warp * 16 + lane % 16;
#pragma unroll
    for (int chunk = 0; chunk < 8; chunk += 4) {
      const Fragment first = load_tiles(weights + get_swizzled_offset(row, chunk + lane / 16));
      const Fragment second = load_tiles(weights + get_swizzled_offset(row, chunk + 2 + lane / 16));
#pragma unroll
      for (int token = 0; token < 2 * kSumCount; token += 8) {
        const Fragment x = load_tiles(input + get_swizzled_offset(token + lane % 8, chunk + lane / 8));
        multiply_add<T>(&sums[token / 2], first, x.words[0], x.words[1]);
        multiply_add<T>(&sums[token / 2], second, x.words[2], x.words[3]);
      }
    }
    __syncwarp();
  }
}

/// The grid is [concurrent weight tiles, splits of K, bands of input rows].
struct PipelineConfig {
  int tile_count;
  int step_count;  ///< The number of `kBoxColumns`-wide steps along K.
  int steps_per_split;
  int stage_count;
  Matrix weight;
  Matrix input;
};

/// A stage is `kBoxColumns` columns of a tile of the weight's rows, and the same columns of up to `kTokens` input rows.
/// `kGroups` warpgroups multiply, each warp 16 rows of the tile. Without `kBands`, the input has no more rows.
template <class T, int kTokens, int kGroups, bool kBands, bool kHopper>
class GemmPipeline {
 public:
  using Config = PipelineConfig;
  /// Whether a block leaves half of the SM's registers to the next kernel.
  static constexpr bool kSharesSm = kHopper && kGroups == 1;
  static constexpr int kEpilogueWarps = 8;
  static constexpr int kTokenCount = kTokens;
  static constexpr bool kHasBands = kBands;
  static constexpr bool kNeedsHopper = kHopper;
  static constexpr int kTileRows = 64 * kGroups;
  static constexpr int kMmaThreads = 128 * kGroups;
  static constexpr int kWeightBytes = kTileRows * kBoxRowBytes;
  static constexpr int kStageBytes = kWeightBytes + kTokens * kBoxRowBytes;

  /// Plans for blocks that have `extra_bytes` of shared memory after the ring.
  static PipelineConfig make_config(const DeviceProperties& device, const Matrix& weight, const Matrix& input,
                                    int extra_bytes, int max_split_count) {
    const auto tile_count = static_cast<int>(ceil_div(weight.row_count, kTileRows));
    const auto step_count = static_cast<int>(ceil_div(weight.column_count, kBoxColumns));
    const int capacity = kGroups == 1 && !kBands ? get_decode_gemm_shared_bytes(device) : device.shared_per_block;
    const int stage_count = std::clamp((capacity - extra_bytes) / kStageBytes, 2, int{kMaxStreamStages});
    const int useful_split_count =
        step_count <= stage_count ? 1 : std::min(max_split_count, ceil_div(step_count, kMinStepsPerSplit));
    const int split_count = std::clamp(get_blocks_per_band(device, input) / tile_count, 1, useful_split_count);
    return {tile_count, step_count, ceil_div(step_count, split_count), stage_count, weight, input};
  }

  /// All bands run at once, so a weight tile is read from memory once for all of them.
  static dim3 get_grid(const DeviceProperties& device, const PipelineConfig& config) {
    const int tiles_per_block = ceil_div(config.tile_count, get_blocks_per_band(device, config.input));
    const dim3 grid(ceil_div(config.tile_count, tiles_per_block), ceil_div(config.step_count, config.steps_per_split),
                    get_band_count(config.input));
    return grid;
  }

  static TmaDescriptors make_descriptors(const PipelineConfig& config) {
    if (!kHopper) return {};
    return {make_tensor_map(config.weight, kTileRows), make_tensor_map(config.input, kTokens)};
  }
  static constexpr int get_stage_bytes(const PipelineConfig& /*config*/) { return kStageBytes; }

  /// Streams the steps [first_step, end_step), at least one, of each of this block's tiles.
  __device__ GemmPipeline(const PipelineConfig& config, const TmaDescriptors& descriptors, std::byte* ring,
                          PipelineBarriers& barriers, int first_step, int end_step)
      : config_(config),
        descriptors_(descriptors),
        ring_(get_shared_address(ring)),
        barriers_(barriers),
        first_step_(first_step),
        end_step_(end_step) {}

  __device__ static int get_first_tile() { return static_cast<int>(blockIdx.x); }
  __device__ static int get_tile_stride() { return static_cast<int>(gridDim.x); }
  __device__ static int get_first_token() { return kBands ? static_cast<int>(blockIdx.z) * kTokens : 0; }
  __device__ int get_token_count() const {
    const auto row_count = static_cast<int>(config_.input.row_count);
    return kBands ? min(kTokens, row_count - get_first_token()) : row_count;
  }
  __device__ int get_first_step() const { return first_step_; }
  __device__ int get_end_step() const { return end_step_; }

  /// The loading warp calls this, the block synchronizes, and that warp calls `load_stages`.
  __device__ void initialize() {
    if constexpr (kHopper) prefetch_tensor_map(descriptors_.weight);
    initialize_barriers();
  }

  __device__ void load_stages() {
    issue_loads(
        WeightLoadSchedule<kHopper>::kTunedWeightBytes, [&](Cursor cursor, int stage) { load_weights(cursor, stage); },
        [&](Cursor cursor, int stage) { load_input(cursor, stage); });
  }

  /// The MMA warps call this before their first stage. It ends the throttling of early loads.
  __device__ void wait_for_input() {
    wait_for_grid_dependency();
    barriers_.is_input_ready = true;
  }

  /// Returns the address of the stage's weights, which its input follows. Both are swizzled, with zeros outside their
  /// matrices.
  __device__ SharedAddress wait_for_stage(const RingPosition& ring) {
    barriers_.filled[ring.stage].wait(ring.parity);
    return ring_ + ring.stage * kStageBytes;
  }

  /// Each MMA warp calls this when it has read the stage.
  __device__ void release_stage(int stage) {
    if (get_lane_index() == 0) barriers_.emptied[stage].arrive();
  }

  /// Each MMA warp calls this to accumulate this block's steps of a tile.
  __device__ void multiply_tile(float (&sums)[kTokens / 2], int warp, int /*tile*/, RingPosition& ring) {
    int previous_stage = 0;
#pragma unroll 1
    for (int step = first_step_; step < end_step_; ++step) {
      multiply_stage<T, kGroups, kHopper>(sums, warp, wait_for_stage(ring));
      if (step > first_step_) release_stage(previous_stage);
      previous_stage = ring.stage;
      ring.advance(config_.stage_count);
    }
    wait_for_sums<kHopper>(sums);
    release_stage(previous_stage);
  }

 protected:
  struct Cursor {
    int tile;
    int step;
  };

  __device__ void initialize_barriers() { barriers_.initialize<kHopper>(config_.stage_count, kMmaThreads / kWarpSize); }
  __device__ Barrier& get_filled_barrier(int stage) { return barriers_.filled[stage]; }

  /// Calls both functions with the cursor and the stage of each step. A stage has `weight_bytes` of weights.
  template <class LoadWeights, class LoadInput>
  __device__ void issue_loads(int weight_bytes, const LoadWeights& load_weights, const LoadInput& load_input) {
    if constexpr (kHopper) {
      if (!elect_one()) return;
      prefetch_tensor_map(descriptors_.input);
    }
    const int load_count =
        ceil_div(config_.tile_count - get_first_tile(), get_tile_stride()) * (end_step_ - first_step_);
    const int early_count = min(load_count, config_.stage_count);
    WeightLoadSchedule<kHopper> schedule(barriers_, config_.stage_count, weight_bytes);
    const Cursor start{get_first_tile(), first_step_};
    Cursor cursor = start;
    for (int i = 0; i < early_count; ++i, advance(cursor)) load_weights(cursor, schedule.acquire_stage());
    wait_for_grid_dependency();
    cursor = start;
    for (int i = 0; i < early_count; ++i, advance(cursor)) load_input(cursor, i);
    for (; cursor.tile < config_.tile_count; advance(cursor)) {
      const int stage = schedule.acquire_stage();
      load_weights(cursor, stage);
      load_input(cursor, stage);
    }
    if constexpr (!kHopper) wait_for_async_copies();
  }

  __device__ void load_input_box(int stage, SharedAddress target, int box) {
    load_box<kTokens>(stage, target, descriptors_.input, config_.input, get_first_token(), box,
                      make_evict_normal_policy());
  }

 private:
  static int get_band_count(const Matrix& input) { return static_cast<int>(ceil_div(input.row_count, kTokens)); }
  static int get_blocks_per_band(const DeviceProperties& device, const Matrix& input) {
    return std::max(1, device.sm_count / get_band_count(input));
  }

  __device__ void advance(Cursor& cursor) const {
    if (++cursor.step < end_step_) return;
    cursor = {cursor.tile + get_tile_stride(), first_step_};
  }

  __device__ void load_weights(Cursor cursor, int stage) {
    if constexpr (kHopper) barriers_.filled[stage].arrive_expecting(kStageBytes);
    load_box<kTileRows>(stage, ring_ + stage * kStageBytes, descriptors_.weight, config_.weight,
                        cursor.tile * kTileRows, cursor.step,
                        kBands && gridDim.z > 1 ? make_evict_normal_policy() : make_evict_first_policy());
  }

  __device__ void load_input(Cursor cursor, int stage) {
    load_input_box(stage, ring_ + stage * kStageBytes + kWeightBytes, cursor.step);
    if constexpr (!kHopper) barriers_.filled[stage].arrive_after_copies();
  }

  template <int kRows>
  __device__ void load_box(int stage, SharedAddress target, const CUtensorMap& map, const Matrix& matrix, int first_row,
                           int step, CachePolicy policy) {
    if constexpr (kHopper) {
      copy_box(target, map, first_row, step * kBoxColumns, barriers_.filled[stage].get_address(), policy);
    } else {
      const int chunk = get_lane_index() % 8;
      const int column = step * kBoxColumns + chunk * 8;
      const int bytes = std::clamp(2 * (static_cast<int>(matrix.column_count) - column), 0, 16);
      const int row_count = bytes > 0 ? static_cast<int>(matrix.row_count) - first_row : 0;
      const T* const origin = static_cast<const T*>(matrix.data);
      const T* source = origin + (first_row + get_lane_index() / 8) * matrix.stride + column;
#pragma unroll
      for (int i = 0; i < kRows / 4; ++i, source += 4 * matrix.stride) {
        const int row = 4 * i + get_lane_index() / 8;
        copy_async(target + get_swizzled_offset(row, chunk), row < row_count ? source : origin,
                   row < row_count ? bytes : 0);
      }
    }
  }

  const PipelineConfig& config_;
  const TmaDescriptors& descriptors_;
  SharedAddress ring_;
  PipelineBarriers& barriers_;
  int first_step_;
  int end_step_;
};

}  // namespace rankwise::cuda
