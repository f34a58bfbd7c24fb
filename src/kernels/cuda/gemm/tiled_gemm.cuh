#pragma once

// A compute-bound GEMM for Hopper, with the epilogue fused. Each block is persistent and warp-specialized: one warp
// loads operands with TMA, two warpgroups multiply, and three warps apply the epilogue to the previous tile, which is
// staged in shared memory. The two blocks of a cluster take adjacent row tiles, and each multicasts half of their right
// operand. K is never split, so a result does not depend on the tile shape or on other rows.
//
// Rows are those of the WGMMAs' left operand, and columns those of the right one. A `Mainloop` loads and multiplies
// them. Its rows are the input's tokens, or with `kTransposed` the weight's rows.

#include "kernels/cuda/common/mma_layout.cuh"
#include "kernels/cuda/common/tensor_map.hpp"
#include "kernels/cuda/gemm/epilogue.cuh"
#include "kernels/cuda/gemm/gemm.hpp"

namespace rankwise::cuda::tiled_gemm {

inline constexpr int kTileRows = 128;
inline constexpr int kMmaWarps = 8;
inline constexpr int kEpilogueWarps = 3;
inline constexpr int kThreads = (kMmaWarps + kEpilogueWarps + 1) * kWarpSize;
inline constexpr int kMaxStages = 8;
inline constexpr int kVectorWidth = 8;
/// Concurrent tiles span this many rows, so that those rows stay in L2 while the columns stream past them.
inline constexpr int kRasterRows = 2048;
/// The time between two tiles' multiplications, in units of one tile column.
inline constexpr int kOverheadColumns = 24;

struct Tiling {
  Tiling(Index row_count, Index column_count, int tile_columns)
      : cluster_size(select_cluster_size(ceil_div(row_count, kTileRows))),
        cluster_row_tiles(static_cast<int>(ceil_div(row_count, cluster_size * kTileRows))),
        column_tiles(static_cast<int>(ceil_div(column_count, tile_columns))) {}

  /// An odd number of row tiles would leave one block of a cluster idle, which matters only if there are few.
  static int select_cluster_size(Index row_tiles) { return row_tiles % 2 == 0 || row_tiles > 16 ? 2 : 1; }
  constexpr int get_tile_count() const { return cluster_row_tiles * column_tiles; }
  int get_wave_count(const DeviceProperties& device) const {
    return ceil_div(get_tile_count(), device.sm_count / cluster_size);
  }

  int cluster_size;
  int cluster_row_tiles;  ///< A cluster tile has `cluster_size * kTileRows` rows.
  int column_tiles;
};

struct Params {
  int token_count;
  int step_count;  ///< The number of stages along K.
  Tiling tiling;
  int stage_count;
  DeviceEpilogue epilogue;
};

struct TileOrigin {
  int row;
  int column;
};

struct StageBarriers {
  Barrier filled[kMaxStages];
  Barrier emptied[kMaxStages];
};

__device__ inline int get_cluster_rank(const Tiling& tiling) {
  return static_cast<int>(blockIdx.x) % tiling.cluster_size;
}

/// Loads a swizzled box of `kTileColumns` rows of the right operand into every block of the cluster.
template <int kTileColumns>
__device__ void load_cluster_box(const Tiling& tiling, SharedAddress target, const CUtensorMap& map, TileOrigin origin,
                                 int box, const Barrier& filled) {
  if (tiling.cluster_size > 1) {
    const int offset = get_cluster_rank(tiling) * (kTileColumns / 2);
    multicast_box(target + offset * kBoxRowBytes, map, origin.column + offset, box * kBoxColumns, filled.get_address(),
                  0b11);
  } else {
    copy_box(target, map, origin.column, box * kBoxColumns, filled.get_address(), make_evict_normal_policy());
  }
}

/// An MMA warp's position in the ring of stages.
class StageReader {
 public:
  __device__ StageReader(const Params& params, std::byte* ring, int stage_bytes, StageBarriers& barriers)
      : params_(params), ring_(ring), stage_bytes_(stage_bytes), barriers_(barriers) {}

  __device__ const std::byte* get_stage() const { return ring_ + position_.stage * stage_bytes_; }
  __device__ void wait_for_stage() { barriers_.filled[position_.stage].wait(position_.parity); }
  /// Moves to the next stage, and returns the index of the current one.
  __device__ int advance() {
    const int stage = position_.stage;
    position_.advance(params_.stage_count);
    return stage;
  }
  __device__ void release_stage(int stage) {
    if (get_lane_index() < params_.tiling.cluster_size) {
      arrive_cluster_mbarrier(barriers_.emptied[stage].get_address(), get_lane_index());
    }
  }

 private:
  const Params& params_;
  std::byte* ring_;
  int stage_bytes_;
  StageBarriers& barriers_;
  RingPosition position_;
};

template <class T, class Mainloop>
class Block {
  static constexpr int kTileColumns = Mainloop::kColumnCount;
  static constexpr bool kTransposed = Mainloop::kTransposed;
  static constexpr int kTileTokens = kTransposed ? kTileColumns : kTileRows;
  static constexpr int kTileWidth = kTransposed ? kTileRows : kTileColumns;

 public:
  /// Follows the ring of stages in shared memory.
  struct Shared {
    alignas(16) T tile[kTileTokens][kTileWidth + 8];  // The padding avoids bank conflicts.
    StageBarriers stages;
    Barrier tile_filled;
    Barrier tile_emptied;
  };

  __device__ Block(const Params& params, const Mainloop& mainloop, std::byte* memory)
      : params_(params),
        tiling_(params.tiling),
        mainloop_(mainloop),
        ring_(memory),
        shared_(*reinterpret_cast<Shared*>(memory + params.stage_count * mainloop.get_stage_bytes())) {}

  __device__ void run() {
    if (threadIdx.x == 0) initialize_barriers();
    sync_cluster();
    wait_for_grid_dependency();
    launch_dependent_grid();
    const int warp = get_warp_index();
    if (warp == kMmaWarps + kEpilogueWarps) {
      if (elect_one()) load_operands();
      __syncwarp();
    } else {
      process_tiles(warp);
    }
    sync_cluster();  // The other block may still arrive at this block's barriers.
  }

 private:
  using Sums = float[kTileColumns / 2];

  __device__ int get_first_tile() const { return static_cast<int>(blockIdx.x) / tiling_.cluster_size; }
  __device__ int get_tile_stride() const { return static_cast<int>(gridDim.x) / tiling_.cluster_size; }

  __device__ TileOrigin locate_tile(int tile) const {
    const int full_height = kRasterRows / (kTileRows * tiling_.cluster_size);
    const int first_row_tile = tile / (full_height * tiling_.column_tiles) * full_height;
    const int height = min(full_height, tiling_.cluster_row_tiles - first_row_tile);
    const int index = tile - first_row_tile * tiling_.column_tiles;
    return {((first_row_tile + index % height) * tiling_.cluster_size + get_cluster_rank(tiling_)) * kTileRows,
            index / height * kTileColumns};
  }

  __device__ void initialize_barriers() {
    mainloop_.prefetch_descriptors();
    for (int stage = 0; stage < params_.stage_count; ++stage) {
      shared_.stages.filled[stage].initialize(1);
      shared_.stages.emptied[stage].initialize(kMmaWarps * tiling_.cluster_size);
    }
    shared_.tile_filled.initialize(kMmaWarps);
    shared_.tile_emptied.initialize(kEpilogueWarps);
  }

  __device__ void load_operands() {
    RingPosition ring;
    for (int tile = get_first_tile(); tile < tiling_.get_tile_count(); tile += get_tile_stride()) {
      const TileOrigin origin = locate_tile(tile);
      for (int step = 0; step < params_.step_count; ++step, ring.advance(params_.stage_count)) {
        shared_.stages.emptied[ring.stage].wait(ring.parity ^ 1);
        mainloop_.load_stage(params_, get_shared_address(ring_) + ring.stage * mainloop_.get_stage_bytes(),
                             shared_.stages.filled[ring.stage], origin, step);
      }
    }
  }

  __device__ void process_tiles(int warp) {
    StageReader reader(params_, ring_, mainloop_.get_stage_bytes(), shared_.stages);
    int parity = 0;
    for (int tile = get_first_tile(); tile < tiling_.get_tile_count(); tile += get_tile_stride(), parity ^= 1) {
      // No multiplication is left to overlap with the last tile's epilogue, so the MMA warps share it.
      const bool is_last = tile + get_tile_stride() >= tiling_.get_tile_count();
      if (warp < kMmaWarps) {
        Sums sums = {};
        mainloop_.multiply_tile(params_, reader, sums, warp, kTransposed ? locate_tile(tile).row : 0);
        if (stores_f32()) {
          store_f32(sums, warp, locate_tile(tile));
        } else {
          stage_sums(sums, warp, parity);
        }
        if (!is_last) continue;
      }
      if (stores_f32()) return;
      const TileOrigin origin = locate_tile(tile);
      const int first_warp = is_last ? 0 : kMmaWarps;
      shared_.tile_filled.wait(parity);
      apply_epilogue(kTransposed ? TileOrigin{origin.column, origin.row} : origin,
                     static_cast<int>(threadIdx.x) - first_warp * kWarpSize,
                     (kMmaWarps + kEpilogueWarps - first_warp) * kWarpSize);
      __syncwarp();
      if (!is_last && get_lane_index() == 0) shared_.tile_emptied.arrive();
    }
  }

  /// Logits bypass the staged tile, which would round them. They have no bias.
  __device__ bool stores_f32() const { return kTransposed && params_.epilogue.get_output().type == DType::f32; }

  __device__ void store_f32(const Sums& sums, int warp, TileOrigin origin) const {
    const Matrix& output = params_.epilogue.get_output();
#pragma unroll
    for (int i = 0; i < kTileColumns / 2; ++i) {
      const int token = origin.column + get_accumulator_column(i);
      const int column = origin.row + warp * 16 + get_accumulator_row(i);
      if (token < params_.token_count && column < params_.epilogue.get_width()) {
        static_cast<float*>(output.data)[token * output.stride + column] = sums[i];
      }
    }
  }

  __device__ void stage_sums(const Sums& sums, int warp, int parity) {
    shared_.tile_emptied.wait(parity ^ 1);
#pragma unroll
    for (int i = 0; i < kTileColumns / 2; i += 2) {
      const int row = warp * 16 + get_accumulator_row(i);
      const int column = get_accumulator_column(i);
      if constexpr (kTransposed) {
        const std::uint32_t pair = pack_pair<T>(sums[i], sums[i + 1]);
        reinterpret_cast<std::uint16_t&>(shared_.tile[column][row]) = pair;
        reinterpret_cast<std::uint16_t&>(shared_.tile[column + 1][row]) = pair >> 16;
      } else {
        store(&shared_.tile[row][column], Floats<2>{{sums[i], sums[i + 1]}});
      }
    }
    __syncwarp();
    if (get_lane_index() == 0) shared_.tile_filled.arrive();
  }

  /// `origin` is in the output, whose rows are tokens.
  __device__ void apply_epilogue(TileOrigin origin, unsigned thread, unsigned thread_count) const {
    constexpr unsigned kRowVectors = kTileWidth / kVectorWidth;
    constexpr int kUnroll = 4;  // Keeps several loads of bias and RoPE operands in flight.
    const int vector_count = min(kTileTokens, params_.token_count - origin.row) * static_cast<int>(kRowVectors);
#pragma unroll 1
    for (unsigned first = thread; static_cast<int>(first) < vector_count; first += kUnroll * thread_count) {
      DeviceEpilogue::Operands<kVectorWidth> operands[kUnroll];
      Packed<T, kVectorWidth> values[kUnroll] = {};
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        const unsigned vector = first + i * thread_count;
        if (vector >= vector_count) continue;
        const unsigned row = vector / kRowVectors;
        const unsigned column = vector % kRowVectors * kVectorWidth;
        values[i] = load_packed<kVectorWidth>(&shared_.tile[row][column]);
        operands[i] = params_.epilogue.prepare<T, kVectorWidth>(origin.row + row, origin.column + column);
      }
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) params_.epilogue.finish<T>(operands[i], values[i].unpack());
    }
  }

  const Params& params_;
  const Tiling& tiling_;
  const Mainloop& mainloop_;
  std::byte* ring_;
  Shared& shared_;
};

template <class T, class Mainloop>
__global__ void __launch_bounds__(kThreads, 1)
    tiled_gemm_kernel(const __grid_constant__ Params params, const __grid_constant__ Mainloop mainloop) {
  if constexpr (kCompilingForHopper) Block<T, Mainloop>(params, mainloop, get_dynamic_shared_memory()).run();
}

template <class T, class Mainloop>
inline constexpr int kExtraBytes = sizeof(typename Block<T, Mainloop>::Shared);

template <class T, class Mainloop>
int get_stage_count(const DeviceProperties& device, int stage_bytes) {
  return std::min(int{kMaxStages}, (device.shared_per_block - kExtraBytes<T, Mainloop>) / stage_bytes);
}

template <class T, class Mainloop>
void launch_blocks(CudaStream& stream, const LinearOp& op, const Tiling& tiling, int step_count,
                   const Mainloop& mainloop) {
  const DeviceProperties& device = stream.get_properties();
  const Params params{static_cast<int>(op.input.row_count), step_count, tiling,
                      get_stage_count<T, Mainloop>(device, mainloop.get_stage_bytes()), DeviceEpilogue(op)};
  const int cluster_count = std::min(device.sm_count / tiling.cluster_size, tiling.get_tile_count());
  launch(stream, tiled_gemm_kernel<T, Mainloop>,
         {dim3(cluster_count * tiling.cluster_size), kThreads,
          params.stage_count * mainloop.get_stage_bytes() + kExtraBytes<T, Mainloop>, tiling.cluster_size},
         params, mainloop);
}

}  // namespace rankwise::cuda::tiled_gemm
