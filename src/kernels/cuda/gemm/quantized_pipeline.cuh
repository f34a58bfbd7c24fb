#pragma once

// The pipeline of a memory-bound GEMM with a quantized weight.

#include "kernels/cuda/gemm/gemm_pipeline.cuh"
#include "kernels/cuda/gemm/quantized_mma.cuh"

namespace rankwise::cuda {

/// Here a step is `tiles_per_step` quantized tiles along K. `weight` is unused.
struct QuantizedPipelineConfig : PipelineConfig {
  QuantizedMatrix matrix;
  int tiles_per_step;
  int weight_bytes;  ///< Of a stage, with padding.
  int stage_bytes;
  int first_token;  ///< The row of the operation at which `input` starts.
};

/// A stage is one step of eight strips, and then the input boxes of those columns. Decoding takes several instructions
/// for each byte, so two warpgroups multiply, each warp one strip.
template <class T, int kTokens, bool kHopper>
class QuantizedPipeline : public GemmPipeline<T, kTokens, 2, false, kHopper> {
  using Base = GemmPipeline<T, kTokens, 2, false, kHopper>;
  using Cursor = Base::Cursor;
  static constexpr int kStripCount = Base::kTileRows / kStripRows;
  static constexpr int kBoxBytes = kTokens * kBoxRowBytes;
  /// With this many tokens, scaling the weights for WGMMA takes fewer instructions than scaling the sums of mma.sync.
  static constexpr bool kUsesWgmma = kHopper && kTokens >= 32;

 public:
  using Config = QuantizedPipelineConfig;
  static constexpr bool kSharesSm = kHopper && kTokens <= 32;
  /// Fewer warps leave each more registers.
  static constexpr int kEpilogueWarps = kHopper && !kSharesSm ? 8 : 4;

  /// Plans for the rows of `input` from `first_token`, and blocks that have `extra_bytes` after the ring.
  static Config make_config(const DeviceProperties& device, const QuantizedMatrix& matrix, const Matrix& input,
                            int first_token, int extra_bytes, int max_split_count) {
    constexpr int kMinTilesPerSplit = 4;
    // Longer copies make up for the few bytes of a 4-bit tile, unless the input would fill the stage.
    const int tiles_per_step = kTokens <= 16 ? 8 / get_code_bits(matrix.encoding) : 1;
    const int weight_bytes = round_up(kStripCount * tiles_per_step * matrix.tile_bytes, kHopper ? kSwizzleBytes : 1);
    const int stage_bytes = weight_bytes + tiles_per_step * kBoxesPerTile * kBoxBytes;
    const int capacity = kSharesSm ? get_decode_gemm_shared_bytes(device) : device.shared_per_block;
    const int step_count = ceil_div(matrix.get_tiles_per_strip(), tiles_per_step);
    const int tile_count = ceil_div(matrix.row_count, Base::kTileRows);
    const int split_count =
        std::clamp(device.sm_count / tile_count, 1,
                   std::min(max_split_count, ceil_div(matrix.get_tiles_per_strip(), kMinTilesPerSplit)));
    return {{tile_count, step_count, ceil_div(step_count, split_count),
             std::min((capacity - extra_bytes) / stage_bytes, int{kMaxStreamStages}), Matrix{},
             input.slice_rows({first_token, std::min<Index>(input.row_count, first_token + kTokens)})},
            matrix,
            tiles_per_step,
            weight_bytes,
            stage_bytes,
            first_token};
  }

  static TmaDescriptors make_descriptors(const Config& config) {
    if (!kHopper) return {};
    return {.input = make_tensor_map(config.input, kTokens)};
  }
  static constexpr int get_stage_bytes(const Config& config) { return config.stage_bytes; }

  __device__ QuantizedPipeline(const Config& config, const TmaDescriptors& descriptors, std::byte* ring,
                               PipelineBarriers& barriers, int first_step, int end_step)
      : Base(config, descriptors, ring, barriers, first_step, end_step), config_(config), ring_(ring) {}

  __device__ int get_first_token() const { return config_.first_token; }
  __device__ void initialize() { Base::initialize_barriers(); }

  __device__ void load_stages() {
    Base::issue_loads(
        config_.weight_bytes, [&](Cursor cursor, int stage) { load_weights(cursor, stage); },
        [&](Cursor cursor, int stage) { load_input(cursor, stage); });
  }

  __device__ void multiply_tile(float (&sums)[kTokens / 2], int warp, int tile, RingPosition& ring) {
    const QuantizedMatrix& matrix = config_.matrix;
    const Floats<2> row_scales = load_row_scales(matrix, tile * kStripCount + warp);
    dispatch_format(matrix, [&]<class Format>(Format) {
#pragma unroll 1
      for (int step = Base::get_first_step(); step < Base::get_end_step(); ++step) {
        const std::byte* weights = get_stage(ring.stage) + warp * get_strip_stride();
        SharedAddress input = get_shared_address(get_stage(ring.stage)) + config_.weight_bytes;
        Base::get_filled_barrier(ring.stage).wait(ring.parity);
#pragma unroll 1
        for (int i = get_step_tile_count(step); i > 0; --i) {
          if constexpr (kUsesWgmma) {
            multiply_scaled_tile<Format>(sums, weights, input);
          } else {
            multiply_quantized_tile<T, Format, kTokens>(sums, matrix, weights, make_box_loader<kTokens>(input));
          }
          weights += matrix.tile_bytes;
          input += kBoxesPerTile * kBoxBytes;
        }
        __syncwarp();
        Base::release_stage(ring.stage);
        ring.advance(config_.stage_count);
      }
    });
    scale_rows(sums, row_scales);
  }

 private:
  template <class Format>
  __device__ void multiply_scaled_tile(float (&sums)[kTokens / 2], const std::byte* tile, SharedAddress input) const {
#pragma unroll 1
    for (int box = 0; box < kBoxesPerTile; ++box) {
      BoxFragments fragments;
      BoxDecoder<T, Format>(config_.matrix, tile, box).scale_fragments(fragments);
      pin_accumulators(sums);
      multiply_fragments<T, true>(sums, fragments, input + box * kBoxBytes);
      wait_for_sums<true>(sums);
    }
  }

  __device__ std::byte* get_stage(int stage) const { return ring_ + stage * config_.stage_bytes; }
  __device__ int get_strip_stride() const { return config_.tiles_per_step * config_.matrix.tile_bytes; }
  __device__ int get_step_tile_count(int step) const {
    return min(config_.tiles_per_step, config_.matrix.get_tiles_per_strip() - step * config_.tiles_per_step);
  }

  /// A warp whose strip is outside the weight multiplies stale data, and the epilogue discards its sums.
  __device__ void load_weights(Cursor cursor, int stage) {
    const QuantizedMatrix& matrix = config_.matrix;
    const int tile_count = get_step_tile_count(cursor.step);
    const int strip_count = min(kStripCount, matrix.get_strip_count() - cursor.tile * kStripCount);
    const int bytes = tile_count * matrix.tile_bytes;
    Barrier& filled = Base::get_filled_barrier(stage);
    if constexpr (kHopper) filled.arrive_expecting(strip_count * bytes + tile_count * kBoxesPerTile * kBoxBytes);
    const std::byte* source = matrix.get_tile(cursor.tile * kStripCount, cursor.step * config_.tiles_per_step);
    SharedAddress target = get_shared_address(get_stage(stage));
#pragma unroll 1
    for (int strip = 0; strip < strip_count; ++strip, source += matrix.strip_bytes, target += get_strip_stride()) {
      filled.start_transfer<kHopper>({target, source, bytes}, make_evict_first_policy());
    }
  }

  __device__ void load_input(Cursor cursor, int stage) {
    const SharedAddress target = get_shared_address(get_stage(stage)) + config_.weight_bytes;
#pragma unroll 1
    for (int box = 0; box < get_step_tile_count(cursor.step) * kBoxesPerTile; ++box) {
      Base::load_input_box(stage, target + box * kBoxBytes, cursor.step * config_.tiles_per_step * kBoxesPerTile + box);
    }
    if constexpr (!kHopper) Base::get_filled_barrier(stage).arrive_after_copies();
  }

  const Config& config_;
  std::byte* ring_;
};

}  // namespace rankwise::cuda
