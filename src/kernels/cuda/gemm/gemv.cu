// A GEMM of one input row, whose time is that of reading the weight plus a fixed latency. To keep that latency short,
// K is never split across blocks: each block streams a range of whole weight rows, and computes the prologue's norm
// for itself. One warp loads, up to eight multiply, and one applies the epilogue or the all-reduce.

#include "kernels/cuda/all_reduce.cuh"
#include "kernels/cuda/common/add_norm.cuh"
#include "kernels/cuda/gemm/epilogue.cuh"
#include "kernels/cuda/gemm/gemm_pipeline.cuh"
#include "kernels/cuda/gemm/quantized_mma.cuh"

namespace rankwise::cuda {
namespace {
namespace gemv {

constexpr int kMmaWarps = 8;
constexpr int kMmaThreads = kMmaWarps * kWarpSize;
constexpr int kThreads = kMmaThreads + 2 * kWarpSize;
constexpr int kNormChunks = 4;
constexpr int kMaxNormColumns = kMmaThreads * kNormChunks * kNormVectorWidth;
constexpr int kMaxColumns = 16384;

// A stage of a dense weight is [kStageRows, kStageColumns], with zeros outside the weight, and one warp multiplies it.
// A stage of a quantized weight is the next `kMmaWarps` tiles in memory, one for each warp.
constexpr int kStageRows = 8;
constexpr int kStageColumns = kWideBoxColumns;
constexpr int kStageRowBytes = 2 * kStageColumns;
constexpr int kStageBytes = kStageRows * kStageRowBytes;
/// The epilogue runs after this many weight rows, and each of its lanes takes four of them.
constexpr int kTileRows = 64;

enum NamedBarrier { kInputReady = 2, kSumsReady, kSumsConsumed };

constexpr int get_stage_bytes(const Matrix& /*weight*/) { return kStageBytes; }
constexpr int get_stage_bytes(const QuantizedMatrix& weight) { return kMmaWarps * weight.tile_bytes; }

template <class WeightMatrix>
struct Params {
  WeightMatrix weight;
  Matrix input;
  int rows_per_block;
  int stage_count;
  int mma_warp_count;  ///< If dense, it divides `stage_count`, so that one warp always reads a stage.
  bool has_prologue;
  AddNormOp prologue;
  DeviceEpilogue epilogue;
  PeerGroup peers;
};

/// Follows the ring of stages in shared memory, and is followed by the input row, with zeros up to a whole stage.
struct alignas(16) Shared {
  float sums[kMmaWarps][kTileRows];
  PipelineBarriers barriers;
  float norm_slots[kNormSlots];
};

template <class T, class WeightMatrix, bool kHopper>
class Block {
  static constexpr bool kDense = std::is_same_v<WeightMatrix, Matrix>;
  /// What a warp multiplies at a time.
  static constexpr int kStepRows = kDense ? kStageRows : kStripRows;
  static constexpr int kStepColumns = kDense ? kStageColumns : kQuantizedTileColumns;

 public:
  __device__ Block(const Params<WeightMatrix>& params, const CUtensorMap& weight_map, std::byte* memory)
      : params_(params),
        weight_map_(weight_map),
        ring_(memory),
        shared_(*reinterpret_cast<Shared*>(memory + params.stage_count * get_stage_bytes(params.weight))),
        input_(reinterpret_cast<T*>(&shared_ + 1)),
        column_count_(static_cast<int>(params.weight.column_count)),
        step_count_(ceil_div(column_count_, kStepColumns)),
        first_row_(static_cast<int>(blockIdx.x) * params.rows_per_block),
        row_count_(min(params.rows_per_block, static_cast<int>(params.weight.row_count) - first_row_)) {}

  __device__ void run() {
    launch_dependent_grid();
    const int warp = get_warp_index();
    if (warp == kMmaWarps + 1) {
      if constexpr (kHopper && kDense) prefetch_tensor_map(weight_map_);
      shared_.barriers.initialize<kHopper>(params_.stage_count, kDense ? 1 : kMmaWarps);
    }
    if (warp == 0) prefetch_parameter(params_);
    __syncthreads();
    if (warp == kMmaWarps + 1) return load_weights();
    if (warp == kMmaWarps) return finish_tiles();
    load_input();
    if constexpr (kDense) {
      multiply_tiles(warp,
                     [&](const std::byte* stage, int step) { return multiply_stage(stage, step * kStepColumns); });
    } else {
      dispatch_format(params_.weight, [&]<class Format>(Format) {
        multiply_tiles(warp, [&](const std::byte* stage, int step) {
          return multiply_quantized_step<Format>(stage + warp * params_.weight.tile_bytes, step * kStepColumns);
        });
      });
    }
  }

 private:
  __device__ void load_weights() {
    if constexpr (kHopper) {
      if (!elect_one()) return;
    }
    load_stages(params_.weight);
    if constexpr (!kHopper) wait_for_async_copies();
  }

  __device__ void load_stages(const Matrix& /*weight*/) {
    WeightLoadSchedule<kHopper> schedule(shared_.barriers, params_.stage_count);
    for (int row = first_row_; row < first_row_ + row_count_; row += kStageRows) {
      for (int column = 0; column < column_count_; column += kStageColumns) {
        load_stage(schedule.acquire_stage(), row, column);
      }
    }
  }

  __device__ void load_stages(const QuantizedMatrix& weight) {
    const int stage_bytes = get_stage_bytes(weight);
    WeightLoadSchedule<kHopper> schedule(shared_.barriers, params_.stage_count, stage_bytes);
    const std::byte* const end = weight.get_tile(ceil_div(first_row_ + row_count_, kStripRows), 0);
    for (const std::byte* source = weight.get_tile(first_row_ / kStripRows, 0); source < end; source += stage_bytes) {
      const int stage = schedule.acquire_stage();
      const auto bytes = static_cast<int>(min(Index{stage_bytes}, Index{end - source}));
      Barrier& filled = shared_.barriers.filled[stage];
      if constexpr (kHopper) filled.arrive_expecting(bytes);
      filled.start_transfer<kHopper>({get_shared_address(ring_) + stage * stage_bytes, source, bytes},
                                     make_evict_first_policy());
      if constexpr (!kHopper) filled.arrive_after_copies();
    }
  }

  __device__ void load_stage(int stage, int first_row, int first_column) {
    const SharedAddress target = get_shared_address(ring_) + stage * kStageBytes;
    Barrier& filled = shared_.barriers.filled[stage];
    if constexpr (kHopper) {
      filled.arrive_expecting(kStageBytes);
      copy_box(target, weight_map_, first_row, first_column / 2, filled.get_address(), make_evict_first_policy());
    } else {
      const Matrix& weight = params_.weight;
#pragma unroll
      for (int i = 0; i < kStageRows * kStageColumns; i += 8 * kWarpSize) {
        const int row = first_row + i / kStageColumns;
        const int column = first_column + i % kStageColumns + 8 * get_lane_index();
        const bool is_valid = row < weight.row_count && column < column_count_;
        copy_async(target + 2 * i + 16 * get_lane_index(), is_valid ? weight.get_row<T>(row) + column : weight.data,
                   is_valid ? 16 : 0);
      }
      filled.arrive_after_copies();
    }
  }

  __device__ void load_input() {
    const int padding_column = column_count_ + 8 * static_cast<int>(threadIdx.x);
    if (padding_column < step_count_ * kStepColumns) store(input_ + padding_column, Floats<8>{});
    const auto wait_for_input = [&] {
      wait_for_grid_dependency();
      if (threadIdx.x == 0) shared_.barriers.is_input_ready = true;
    };
    if (params_.has_prologue) {
      AddNormRow<T, kNormChunks, true> row(params_.prologue, 0, kMmaThreads);
      wait_for_input();
      row.run(blockIdx.x == 0, shared_.norm_slots, input_);
    } else {
      const T* const source = params_.input.template get_row<T>(0);
      wait_for_input();
      for (int column = 8 * static_cast<int>(threadIdx.x); column < column_count_; column += 8 * kMmaThreads) {
        copy_async(get_shared_address(input_ + column), source + column);
      }
      wait_for_async_copies();
    }
    sync_named_barrier(kInputReady, kMmaThreads);
  }

  /// The steps of the block's rows are numbered in the order of loading, and dealt to the warps in turn.
  template <class Multiply>
  __device__ void multiply_tiles(int warp, const Multiply& multiply) {
    const int lane = get_lane_index();
    const bool has_sum = kDense ? lane < kStageRows : lane % 4 < 2;
    const int lane_row = lane % 4 * (kDense ? 2 : 8) + lane / 4;
    RingPosition ring{kDense ? warp : 0};
    int row = 0;
    int step = warp;
    for (int tile_row = 0; tile_row < row_count_; tile_row += kTileRows) {
      if (tile_row > 0) sync_named_barrier(kSumsConsumed, kMmaThreads + kWarpSize);
      store(shared_.sums[warp] + 2 * lane, Floats<2>{});
      __syncwarp();
#pragma unroll 1
      while (warp < params_.mma_warp_count) {
        for (; step >= step_count_; step -= step_count_) row += kStepRows;
        if (row >= min(row_count_, tile_row + kTileRows)) break;
        shared_.barriers.filled[ring.stage].wait(ring.parity);
        const float sum = multiply(ring_ + ring.stage * get_stage_bytes(params_.weight), step);
        __syncwarp();
        if (lane == 0) shared_.barriers.emptied[ring.stage].arrive();
        if (has_sum) shared_.sums[warp][row - tile_row + lane_row] += sum;
        step += params_.mma_warp_count;
        ring.advance(params_.stage_count, kDense ? params_.mma_warp_count : 1);
      }
      arrive_named_barrier(kSumsReady, kMmaThreads + kWarpSize);
    }
  }

  /// Returns, in each lane l < 8, the dot product of row 2 (l % 4) + l / 4. The weight is the MMA's right operand.
  /// The order of K does not matter, so each lane reads 8 adjacent columns of both operands. To avoid bank conflicts,
  /// odd weight rows swap each pair of 32-column groups; the left operand's row 1 has the input in that order.
  __device__ float multiply_stage(const std::byte* stage, int first_column) const {
    constexpr int kChains = 4;
    const int lane = get_lane_index();
    const bool is_odd_row = lane / 4 % 2 == 1;
    const int offsets[2] = {lane % 4 * 8 + (is_odd_row ? 32 : 0), lane % 4 * 8 + (is_odd_row ? 0 : 32)};
    const T* const weights = reinterpret_cast<const T*>(stage + lane / 4 * kStageRowBytes);
    const T* const input = input_ + first_column;
    float sums[kChains][4] = {};
#pragma unroll
    for (int i = 0; i < kStageColumns / 32; ++i) {
      const int column = i / 2 * 64 + offsets[i % 2];
      const auto w = load_packed<8>(weights + column);
      const auto x = lane < kStageRows ? load_packed<8>(input + column) : Packed<T, 8>{};
      multiply_add<T>(sums[2 * i % kChains], {{x.words[0], 0, x.words[1], 0}}, w.words[0], w.words[1]);
      multiply_add<T>(sums[(2 * i + 1) % kChains], {{x.words[2], 0, x.words[3], 0}}, w.words[2], w.words[3]);
    }
    const auto add_chains = [&](int i) { return (sums[0][i] + sums[1][i]) + (sums[2][i] + sums[3][i]); };
    return is_odd_row ? add_chains(1) : add_chains(0);
  }

  /// Returns, in each lane l with l % 4 < 2, the dot product of row 8 (l % 4) + l / 4, without its row scale. Every
  /// column of the MMA's right operand is the input.
  template <class Format>
  __device__ float multiply_quantized_step(const std::byte* tile, int first_column) const {
    const SharedAddress input = get_shared_address(input_ + first_column + get_lane_index() / 8 * 8);
    float sums[4] = {};
    multiply_quantized_tile<T, Format, 8>(sums, params_.weight, tile, [&](int box, int /*first_token*/, int fragment) {
      return load_tiles(input + 2 * (box * kBoxColumns + 16 * fragment));
    });
    return get_lane_index() % 4 == 0 ? sums[0] : sums[2];
  }

  __device__ void finish_tiles() {
    const int lane_row = 4 * get_lane_index();
    wait_for_grid_dependency();
    const bool is_reduced = params_.peers.size > 0;
    const unsigned buffer = is_reduced && lane_row == 0 ? AllReduceRound::acquire_buffer(params_.peers) : 0;
    const AllReduceRound round(params_.peers, make_warp_uniform(buffer));
#pragma unroll 1
    for (int tile_row = 0; tile_row < row_count_; tile_row += kTileRows) {
      const int row = first_row_ + tile_row + lane_row;
      const bool is_active = lane_row < min(kTileRows, row_count_ - tile_row);
      DeviceEpilogue::Operands<4> operands;
      if (is_active) operands = epilogue_.prepare<T, 4>(0, row);
      Floats<4> row_scales{{1, 1, 1, 1}};
      if constexpr (!kDense) {
        if (is_active && params_.weight.row_scales != nullptr) row_scales = load<4>(params_.weight.row_scales + row);
      }
      sync_named_barrier(kSumsReady, kMmaThreads + kWarpSize);
      Floats<4> y = {};
#pragma unroll
      for (int warp = 0; warp < kMmaWarps; ++warp) {
        const Floats<4> terms = load<4>(shared_.sums[warp] + lane_row % kTileRows);
#pragma unroll
        for (int i = 0; i < 4; ++i) y.values[i] += terms.values[i];
      }
      if (tile_row + kTileRows < row_count_) arrive_named_barrier(kSumsConsumed, kMmaThreads + kWarpSize);
      if constexpr (!kDense) {
#pragma unroll
        for (int i = 0; i < 4; ++i) y.values[i] *= row_scales.values[i];
      }
      if (is_reduced && is_active) {
        round.send_values<T>(row / 4, y);
        y = round.receive_sums<T>(row / 4);
      }
      epilogue_.finish<T>(operands, y);
    }
  }

  const Params<WeightMatrix>& params_;
  const DeviceEpilogue& epilogue_ = params_.epilogue;
  const CUtensorMap& weight_map_;
  std::byte* ring_;
  Shared& shared_;
  T* input_;
  int column_count_;
  int step_count_;
  int first_row_;
  int row_count_;
};

template <class T, class WeightMatrix, bool kHopper>
__global__ void __launch_bounds__(kThreads, 2)
    gemv_kernel(const __grid_constant__ Params<WeightMatrix> params, const __grid_constant__ CUtensorMap weight_map) {
  if constexpr (!kHopper || kCompilingForHopper) {
    Block<T, WeightMatrix, kHopper>(params, weight_map, get_dynamic_shared_memory()).run();
  }
}

template <class WeightMatrix>
void launch_blocks(CudaStream& stream, const LinearOp& op, const WeightMatrix& weight, const PeerGroup& peers) {
  constexpr bool kDense = std::is_same_v<WeightMatrix, Matrix>;
  const DeviceProperties& device = stream.get_properties();
  const bool has_prologue = op.prologue && is_simple_rms_norm(*op.prologue) && weight.column_count <= kMaxNormColumns;
  if (op.prologue && !has_prologue) add_norm(stream, *op.prologue);
  const auto extra_bytes = static_cast<int>(sizeof(Shared) + 2 * round_up(weight.column_count, kStageColumns));
  const int max_stages =
      std::min(int{kMaxStreamStages}, (get_decode_gemm_shared_bytes(device) - extra_bytes) / get_stage_bytes(weight));
  const int stages_per_warp = ceil_div(max_stages, kMmaWarps);
  const int warp_count = kDense ? max_stages / stages_per_warp : kMmaWarps;
  const Params<WeightMatrix> params{
      weight,
      op.input,
      static_cast<int>(round_up(ceil_div(weight.row_count, device.sm_count), kDense ? kStageRows : kStripRows)),
      kDense ? warp_count * stages_per_warp : max_stages,
      warp_count,
      has_prologue,
      op.prologue.value_or(AddNormOp{}),
      DeviceEpilogue(op),
      peers};
  const Grid grid{dim3(ceil_div(weight.row_count, params.rows_per_block)), kThreads,
                  params.stage_count * get_stage_bytes(weight) + extra_bytes};
  CUtensorMap weight_map{};
  if constexpr (kDense) {
    if (device.hopper) weight_map = make_wide_tensor_map(weight, kStageRows);
  }
  dispatch_half_type(op.input.type, [&]<class T>(T) {
    launch(stream, device.hopper ? gemv_kernel<T, WeightMatrix, true> : gemv_kernel<T, WeightMatrix, false>, grid,
           params, weight_map);
  });
}

}  // namespace gemv
}  // namespace

bool supports_gemv(const LinearOp& op) {
  return supports_streaming_gemm(op, false) && op.input.row_count == 1 && op.input.column_count % 8 == 0 &&
         op.input.column_count <= gemv::kMaxColumns;
}

void launch_gemv(CudaStream& stream, const LinearOp& op, const Matrix& weight, const PeerGroup& peers) {
  gemv::launch_blocks(stream, op, weight, peers);
}

void launch_gemv(CudaStream& stream, const LinearOp& op, const QuantizedMatrix& weight, const PeerGroup& peers) {
  gemv::launch_blocks(stream, op, weight, peers);
}

}  // namespace rankwise::cuda
