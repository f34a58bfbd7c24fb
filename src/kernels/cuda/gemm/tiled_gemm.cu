// The tiled GEMM of a dense weight.

#include "kernels/cuda/gemm/tiled_gemm.cuh"

namespace rankwise::cuda {
namespace tiled_gemm {
namespace {

/// A stage is a box of the input and then a box of the weight.
template <class T, int kTileColumns>
struct DenseMainloop {
  static constexpr int kColumnCount = kTileColumns;
  static constexpr bool kTransposed = false;
  static constexpr int kInputBytes = kTileRows * kBoxRowBytes;

  static constexpr int get_stage_bytes() { return kInputBytes + kTileColumns * kBoxRowBytes; }

  __device__ void prefetch_descriptors() const {
    prefetch_tensor_map(descriptors.input);
    prefetch_tensor_map(descriptors.weight);
  }

  __device__ void load_stage(const Params& params, SharedAddress stage, Barrier& filled, TileOrigin origin,
                             int step) const {
    filled.arrive_expecting(get_stage_bytes());
    load_cluster_box<kTileColumns>(params.tiling, stage + kInputBytes, descriptors.weight, origin, step, filled);
    copy_box(stage, descriptors.input, origin.row, step * kBoxColumns, filled.get_address(),
             make_evict_normal_policy());
  }

  __device__ void multiply_tile(const Params& params, StageReader& reader, float (&sums)[kTileColumns / 2], int warp,
                                int /*first_row*/) const {
    int previous_stage = 0;
#pragma unroll 1
    for (int step = 0; step < params.step_count; ++step) {
      const SharedAddress stage = get_shared_address(reader.get_stage());
      const std::uint64_t input = make_swizzled_descriptor(stage + warp / 4 * 64 * kBoxRowBytes);
      const std::uint64_t weight = make_swizzled_descriptor(stage + kInputBytes);
      reader.wait_for_stage();
      fence_wgmma();
#pragma unroll
      for (int k = 0; k < kBoxColumns / 16; ++k) start_wgmma<T>(sums, input + 2 * k, weight + 2 * k, true);
      commit_wgmma();
      wait_for_wgmma<1>();
      if (step > 0) reader.release_stage(previous_stage);
      previous_stage = reader.advance();
    }
    wait_for_sums<true>(sums);
    reader.release_stage(previous_stage);
  }

  TmaDescriptors descriptors;
};

template <class T, int kTileColumns>
void launch_dense_tiles(CudaStream& stream, const LinearOp& op, const Matrix& weight) {
  const Tiling tiling(op.input.row_count, weight.row_count, kTileColumns);
  launch_blocks<T>(stream, op, tiling, static_cast<int>(ceil_div(weight.column_count, kBoxColumns)),
                   DenseMainloop<T, kTileColumns>{{make_tensor_map(weight, kTileColumns / tiling.cluster_size),
                                                   make_tensor_map(op.input, kTileRows)}});
}

/// Selects the width whose waves of tiles take the least time. Narrow tiles have a higher relative overhead.
template <class T, int... kWidths>
void launch_fastest(CudaStream& stream, const LinearOp& op, const Matrix& weight) {
  const std::array times{Tiling(op.input.row_count, weight.row_count, kWidths).get_wave_count(stream.get_properties()) *
                         (kWidths + kOverheadColumns)...};
  constexpr std::array kLaunchers{launch_dense_tiles<T, kWidths>...};
  kLaunchers[std::ranges::min_element(times) - times.begin()](stream, op, weight);
}

}  // namespace
}  // namespace tiled_gemm

bool prefers_tiled_gemm(const DeviceProperties& device, const LinearOp& op, bool exact) {
  using tiled_gemm::kTileRows;
  const auto* store = std::get_if<StoreEpilogue>(&op.epilogue);
  const bool is_supported = device.hopper && op.input.type != DType::f32 && op.input.column_count > 0 &&
                            op.input.row_count > kTileRows / 2 &&
                            (store == nullptr || store->output.type == op.input.type) &&
                            DeviceEpilogue(op).supports_width(tiled_gemm::kVectorWidth);
  // Its advantage over cuBLAS is the fused epilogue, and it needs enough tiles to occupy most SMs.
  const bool has_epilogue = store == nullptr || op.bias != nullptr;
  const Index tile_count = ceil_div(op.input.row_count, kTileRows) * ceil_div(op.weight->get_row_count(), kTileRows);
  return is_supported && (exact || (has_epilogue && 4 * tile_count >= 3 * device.sm_count));
}

void launch_tiled_gemm(CudaStream& stream, const LinearOp& op, const Matrix& weight) {
  dispatch_half_type(weight.type,
                     [&]<class T>(T) { tiled_gemm::launch_fastest<T, 256, 192, 128>(stream, op, weight); });
}

}  // namespace rankwise::cuda
