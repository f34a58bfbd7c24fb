// The tiled GEMM of a quantized weight. The weight is the WGMMAs' left operand, which they can take from registers, so
// each warp decodes one strip and no weight is decoded twice in a tile.

#include "kernels/cuda/gemm/quantized_mma.cuh"
#include "kernels/cuda/gemm/tiled_gemm.cuh"

namespace rankwise::cuda {
namespace tiled_gemm {
namespace {

/// A stage is `kBoxCount` boxes of the input, one quantized tile for each MMA warp, and `kTailBytes`.
template <int kTokens, int kBoxCount, int kTailBytes>
struct QuantizedStages {
  static constexpr int kColumnCount = kTokens;
  static constexpr bool kTransposed = true;
  static constexpr int kBoxBytes = kTokens * kBoxRowBytes;

  static constexpr int get_tail_offset(const QuantizedMatrix& matrix) {
    return kBoxCount * kBoxBytes + kMmaWarps * matrix.tile_bytes;
  }
  static constexpr int compute_stage_bytes(const QuantizedMatrix& matrix) {
    return round_up(get_tail_offset(matrix) + kTailBytes, kSwizzleBytes);
  }
  constexpr int get_stage_bytes() const { return compute_stage_bytes(weight); }

  __device__ void prefetch_descriptors() const { prefetch_tensor_map(input); }
  __device__ const std::byte* get_warp_tile(const std::byte* stage, int warp) const {
    return stage + kBoxCount * kBoxBytes + warp * weight.tile_bytes;
  }

  /// A warp whose strip is outside the weight multiplies stale data, and the epilogue discards its sums.
  __device__ void load_stage(const Params& params, SharedAddress stage, Barrier& filled, TileOrigin origin, int step,
                             int tail_bytes = 0) const {
    const int first_strip = origin.row / kStripRows;
    const int strip_count = max(0, min(kMmaWarps, weight.get_strip_count() - first_strip));
    filled.arrive_expecting(kBoxCount * kBoxBytes + strip_count * weight.tile_bytes + tail_bytes);
#pragma unroll
    for (int box = 0; box < kBoxCount; ++box) {
      load_cluster_box<kTokens>(params.tiling, stage + box * kBoxBytes, input, origin, step * kBoxCount + box, filled);
    }
    const std::byte* source = weight.get_tile(first_strip, step);
    SharedAddress target = stage + kBoxCount * kBoxBytes;
#pragma unroll 1
    for (int strip = 0; strip < strip_count; ++strip, source += weight.strip_bytes, target += weight.tile_bytes) {
      filled.start_transfer<true>({target, source, weight.tile_bytes}, make_evict_normal_policy());
    }
  }

  CUtensorMap input;
  QuantizedMatrix weight;
};

/// Multiplies a 16-bit input. While one warpgroup decodes, the other keeps the tensor cores busy.
template <class T, int kTokens>
struct MixedMainloop : QuantizedStages<kTokens, kBoxesPerTile, 0> {
  /// Decoding limits the narrowest tiles.
  static constexpr int kStepCycles = 8 * (std::max(kTokens, 80) + kOverheadColumns);

  static MixedMainloop make_mainloop(CudaStream& /*stream*/, const Matrix& input, const QuantizedMatrix& weight,
                                     int box_rows) {
    return {{make_tensor_map(input, box_rows), weight}};
  }

  __device__ void multiply_tile(const Params& params, StageReader& reader, float (&sums)[kTokens / 2], int warp,
                                int first_row) const {
    const Floats<2> row_scales = load_row_scales(this->weight, first_row / kStripRows + warp);
    dispatch_format(this->weight, [&]<class Format>(Format) {
#pragma unroll 1
      for (int step = 0; step < params.step_count; ++step) {
        const std::byte* const stage = reader.get_stage();
        reader.wait_for_stage();
        BoxFragments fragments[kBoxesPerTile];
        pin_accumulators(sums);
#pragma unroll
        for (int box = 0; box < kBoxesPerTile; ++box) {
          BoxDecoder<T, Format>(this->weight, this->get_warp_tile(stage, warp), box).scale_fragments(fragments[box]);
          multiply_fragments<T, true>(sums, fragments[box], get_shared_address(stage) + box * this->kBoxBytes);
        }
        wait_for_sums<true>(sums);
        reader.release_stage(reader.advance());
      }
    });
    scale_rows(sums, row_scales);
  }
};

/// Multiplies an 8-bit weight by an input in the same encoding. `Sum` is int for int8, and float for FP8. With
/// `kHasSlots`, each tile has one scale for each row. The tail of the last stage has the tokens' scales.
template <class Sum, int kTokens, bool kHasSlots>
struct ByteMainloop : QuantizedStages<kTokens, 1, kTokens * sizeof(float)> {
  using Stages = QuantizedStages<kTokens, 1, kTokens * sizeof(float)>;
  static constexpr int kStepCycles = 4 * (kTokens + kOverheadColumns);
  static constexpr int kWgmmasPerStep = kQuantizedTileColumns / 32;
  static_assert(kMaxTileTokens % kTokens == 0);

  static ByteMainloop make_mainloop(CudaStream& stream, const Matrix& input, const QuantizedMatrix& weight,
                                    int box_rows) {
    const QuantizedInput quantized = quantize_input(stream, input, weight.encoding);
    return {{make_tensor_map(quantized.code_pairs, box_rows), weight}, quantized.scales};
  }

  __device__ void load_stage(const Params& params, SharedAddress stage, Barrier& filled, TileOrigin origin,
                             int step) const {
    const int scale_bytes = step + 1 == params.step_count ? kTokens * sizeof(float) : 0;
    Stages::load_stage(params, stage, filled, origin, step, scale_bytes);
    if (scale_bytes == 0) return;
    filled.start_transfer<true>(
        {stage + Stages::get_tail_offset(this->weight), token_scales + origin.column, scale_bytes},
        make_evict_normal_policy());
  }

  __device__ void multiply_tile(const Params& params, StageReader& reader, float (&sums)[kTokens / 2], int warp,
                                int first_row) const {
    if constexpr (kHasSlots) {
      multiply_groups(params, reader, sums, warp);
    } else {
      const Floats<2> row_scales = load_row_scales(this->weight, first_row / kStripRows + warp);
      Sum products[kTokens / 2] = {};
      multiply_codes(params, reader, products, warp);
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) sums[i] = static_cast<float>(products[i]);
      scale_rows(sums, row_scales);
    }
    const auto* const scales =
        reinterpret_cast<const float*>(reader.get_stage() + Stages::get_tail_offset(this->weight));
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) sums[i] *= load<2>(scales + get_accumulator_column(i / 4 * 4)).values[i % 2];
    __syncwarp();
    reader.release_stage(reader.advance());
  }

  /// Without slots, a warpgroup's four tiles form one operand in shared memory. `reader` stays at the last stage.
  __device__ void multiply_codes(const Params& params, StageReader& reader, Sum (&products)[kTokens / 2],
                                 int warp) const {
    constexpr int kChunkStride = QuantizedMatrix::get_chunk_offset(0, 1, 8);
    constexpr int kRowGroupStride = QuantizedMatrix::get_chunk_offset(8, 0, 8);
    int previous_stage = 0;
#pragma unroll 1
    for (int step = 0; step < params.step_count; ++step) {
      const std::byte* const stage = reader.get_stage();
      const std::uint64_t codes = make_tiled_descriptor(get_shared_address(this->get_warp_tile(stage, warp / 4 * 4)),
                                                        kChunkStride, kRowGroupStride);
      const std::uint64_t box = make_swizzled_descriptor(get_shared_address(stage));
      reader.wait_for_stage();
      fence_wgmma();
#pragma unroll
      for (int k = 0; k < kWgmmasPerStep; ++k)
        start_byte_wgmma(products, codes + k * kChunkStride / 8, box + 2 * k, true);
      commit_wgmma();
      wait_for_wgmma<1>();
      if (step > 0) reader.release_stage(previous_stage);
      if (step + 1 < params.step_count) previous_stage = reader.advance();
    }
    wait_for_sums<true>(products);
  }

  /// Scales each tile's products while the other warpgroup multiplies. `reader` stays at the last stage.
  __device__ void multiply_groups(const Params& params, StageReader& reader, float (&sums)[kTokens / 2],
                                  int warp) const {
    Sum products[kTokens / 2] = {};
#pragma unroll 1
    for (int step = 0; step < params.step_count; ++step) {
      const std::byte* const tile = this->get_warp_tile(reader.get_stage(), warp);
      const std::uint64_t box = make_swizzled_descriptor(get_shared_address(reader.get_stage()));
      reader.wait_for_stage();
      const Floats<2> scales = load_lane_scales<ScaleType::f32>(tile + this->weight.get_slot_offset(0));
      Fragment codes[kWgmmasPerStep];
#pragma unroll
      for (int k = 0; k < kWgmmasPerStep; ++k) codes[k] = load_chunk_pair<8>(tile, k);
      pin_accumulators(products);
      fence_wgmma();
#pragma unroll
      for (int k = 0; k < kWgmmasPerStep; ++k) start_byte_wgmma(products, codes[k], box + 2 * k, k > 0);
      commit_wgmma();
      wait_for_sums<true>(products);
      if (step + 1 < params.step_count) reader.release_stage(reader.advance());
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) sums[i] = fmaf(products[i], scales.values[i / 2 % 2], sums[i]);
    }
  }

  const float* token_scales;
};

template <class T, class Mainloop>
void launch_quantized_tiles(CudaStream& stream, const LinearOp& op, const QuantizedMatrix& weight) {
  const Tiling tiling(weight.row_count, op.input.row_count, Mainloop::kColumnCount);
  launch_blocks<T>(stream, op, tiling, weight.get_tiles_per_strip(),
                   Mainloop::make_mainloop(stream, op.input, weight, Mainloop::kColumnCount / tiling.cluster_size));
}

template <class T, class... Mainloops>
std::optional<QuantizedTiledPlan> select_fastest(const DeviceProperties& device, const LinearOp& op,
                                                 const QuantizedMatrix& weight) {
  constexpr int kMinStageCount = 3;
  std::optional<QuantizedTiledPlan> best;
  const auto consider = [&]<class Mainloop>(std::type_identity<Mainloop>) {
    if (get_stage_count<T, Mainloop>(device, Mainloop::compute_stage_bytes(weight)) < kMinStageCount) return;
    const Tiling tiling(weight.row_count, op.input.row_count, Mainloop::kColumnCount);
    const Index cycle_count =
        Index{tiling.get_wave_count(device)} * weight.get_tiles_per_strip() * Mainloop::kStepCycles;
    if (!best || cycle_count < best->cycle_count) best = {cycle_count, launch_quantized_tiles<T, Mainloop>};
  };
  (consider(std::type_identity<Mainloops>{}), ...);
  return best;
}

template <class T>
std::optional<QuantizedTiledPlan> select_mainloop(const DeviceProperties& device, const LinearOp& op,
                                                  const QuantizedMatrix& weight) {
  if (op.weight->get_format().allows_quantized_input) {
    const bool is_fp8 = weight.encoding == WeightEncoding::fp8_e4m3;
    if (weight.slot_count == 0 && is_fp8) {
      return select_fastest<T, ByteMainloop<float, 256, false>, ByteMainloop<float, 128, false>>(device, op, weight);
    }
    if (weight.slot_count == 0) {
      return select_fastest<T, ByteMainloop<int, 256, false>, ByteMainloop<int, 128, false>>(device, op, weight);
    }
    if (is_fp8 && weight.slot_count == weight.get_tiles_per_strip()) {
      return select_fastest<T, ByteMainloop<float, 128, true>>(device, op, weight);
    }
  }
  return select_fastest<T, MixedMainloop<T, 192>, MixedMainloop<T, 128>, MixedMainloop<T, 64>>(device, op, weight);
}

}  // namespace
}  // namespace tiled_gemm

std::optional<QuantizedTiledPlan> plan_quantized_tiled_gemm(const DeviceProperties& device, const LinearOp& op,
                                                            const QuantizedMatrix& weight) {
  const DeviceEpilogue epilogue(op);
  std::optional<QuantizedTiledPlan> plan;
  if (device.hopper && epilogue.supports_width(tiled_gemm::kVectorWidth) &&
      (epilogue.get_output().type != DType::f32 || op.bias == nullptr)) {
    dispatch_half_type(op.input.type, [&]<class T>(T) { plan = tiled_gemm::select_mainloop<T>(device, op, weight); });
  }
  return plan;
}

}  // namespace rankwise::cuda
