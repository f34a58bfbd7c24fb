// The experts' GEMMs, one launch for each projection. Except with `WeightPath::scaled_sums`, a sum is one chain over K
// whatever the tile shape, so it is batch-invariant. A block streams its weight rows once, and no block reads an
// unselected expert.

#include <algorithm>
#include <utility>
#include <vector>

#include "kernels/cuda/gemm/block_gemm.cuh"
#include "kernels/cuda/gemm/fixed_point.cuh"
#include "kernels/cuda/gemm/gemm_pipeline.cuh"
#include "kernels/cuda/gemm/quantized_mma.cuh"
#include "kernels/cuda/gemm/quantized_row.cuh"
#include "kernels/cuda/moe/expert_tile.cuh"

namespace rankwise::cuda {
namespace {

static_assert(kExpertBlockSize == kBoxColumns, "an input box is one reduction block");

/// How the weights of a stage reach the tensor cores.
enum class WeightPath : std::uint8_t {
  dense,
  dequantized,  ///< Decoded and scaled in registers. Without WGMMA, the bits are those of the simple kernel.
  scaled_sums,  ///< Only decoded, as in the streaming GEMM.
};

/// For 16-bit inputs. The input rows are gathered and the weight's address is known only on the device, so
/// all threads load with cp.async instead of TMA. Each of `kGroups` warpgroups multiplies 64 weight rows.
/// A launch takes either the dense or the quantized experts. A stage is their weights, and then `kBoxCount` input
/// boxes.
template <class T, int kTokens, int kGroups, bool kHopper, WeightPath kPath>
class GroupedGemmBlock {
 public:
  static constexpr int kRows = 64 * kGroups;
  static constexpr int kThreads = 128 * kGroups;
  static constexpr bool kDense = kPath == WeightPath::dense;
  static constexpr int kBoxCount = kDense ? 1 : kBoxesPerTile;
  static constexpr int kBoxBytes = kTokens * kBoxRowBytes;
  static constexpr int kStepColumns = kBoxCount * kBoxColumns;
  static constexpr int kMinStageCount = kDense ? 3 : 2;
  // The ring is reused for the sums. A stage's weights take at least half of the bytes of dense ones.
  static_assert(kTokens * ExpertTile<kRows>::kSumsStride * sizeof(float) <=
                kMinStageCount * (kRows * kBoxRowBytes / 2 + kBoxCount * kBoxBytes));

  static constexpr int get_weight_bytes(const GroupedGemmParams& params) {
    return kDense ? kRows * kBoxRowBytes : params.weight_bytes;
  }
  static constexpr int get_stage_bytes(const GroupedGemmParams& params) {
    return get_weight_bytes(params) + kBoxCount * kBoxBytes;
  }

  /// `memory` holds the ring of stages, and then a barrier for each.
  __device__ GroupedGemmBlock(const GroupedGemmParams& params, std::byte* memory)
      : params_(params),
        tile_(params),
        ring_(memory),
        filled_(reinterpret_cast<Barrier*>(memory + params.stage_count * get_stage_bytes(params))) {}

  __device__ void run() {
    if (!has_work()) return wait_for_grid_dependency();
    Sums sums = {};
    multiply(sums, [] {});
    auto* const staged_sums = reinterpret_cast<float*>(ring_);
    __syncthreads();
    for_each_sum([&](int i, int token, int row) { staged_sums[token * tile_.kSumsStride + row] = sums[i]; });
    __syncthreads();
    tile_.template apply_epilogue<T>(staged_sums);
  }

  __device__ void run_fixed_point() {
    if (!has_work()) return wait_for_grid_dependency();
    if (tile_.get_depth() == 0) {
      wait_for_grid_dependency();
      return tile_.add_fixed_point_bias();
    }
    Sums sums = {};
    FixedPointWord totals[kSumCount] = {};
    std::uint32_t overflow_mask = 0;
    static_assert(kSumCount <= 32);
    multiply(sums, [&] {
#pragma unroll
      for (int i = 0; i < kSumCount; ++i) {
        overflow_mask |= is_out_of_range(sums[i]) ? 1U << i : 0;
        totals[i] += to_fixed_point(std::exchange(sums[i], 0.0F));
      }
    });
    for_each_sum([&](int i, int token, int row) {
      const int step_row = tile_.get_step_row(token);
      atomicAdd(get_sum_address(params_.sums, step_row, tile_.get_first_row() + row), totals[i]);
      if ((overflow_mask >> i & 1) != 0) flag_overflow(params_.sums, step_row, tile_.get_first_row() + row);
    });
    tile_.add_fixed_point_bias();
  }

 private:
  static constexpr int kSumCount = kTokens / 2;
  /// Eight threads load a row of a stage, and the block loads this many rows at once.
  static constexpr int kRowsPerPass = kThreads / 8;
  using Sums = float[kSumCount];
  /// This thread's source rows, which are null outside the matrix.
  template <int kRowCount>
  using SourceRows = const T * [kRowCount / kRowsPerPass];

  __device__ bool has_work() const { return !tile_.empty() && tile_.is_quantized() != kDense; }
  __device__ std::byte* get_stage(int stage) const { return ring_ + stage * get_stage_bytes(params_); }
  __device__ int get_strip() const { return tile_.get_first_row() / kStripRows + warp_; }

  template <int kPassCount, class GetRow>
  __device__ static void find_rows(const T* (&rows)[kPassCount], int row_count, const GetRow& get_row) {
#pragma unroll
    for (int pass = 0; pass < kPassCount; ++pass) {
      const int row = pass * kRowsPerPass + static_cast<int>(threadIdx.x) / 8;
      rows[pass] = row < row_count ? get_row(row) : nullptr;
    }
  }

  /// Starts the swizzled copy of the columns of `box`, with zeros outside the matrix.
  template <int kPassCount>
  __device__ void load_rows(const T* const (&rows)[kPassCount], int box, int stage, int offset) const {
    const auto thread = static_cast<int>(threadIdx.x);
    const int column = box * kBoxColumns + thread % 8 * 8;
    const int bytes = std::clamp(2 * (tile_.get_depth() - column), 0, 16);
    const SharedAddress target =
        get_shared_address(get_stage(stage)) + offset + get_swizzled_offset(thread / 8, thread % 8);
#pragma unroll
    for (int pass = 0; pass < kPassCount; ++pass) {
      const bool is_valid = rows[pass] != nullptr && bytes > 0;
      copy_async(target + pass * kRowsPerPass * kBoxRowBytes, is_valid ? rows[pass] + column : params_.input.data,
                 is_valid ? bytes : 0);
    }
  }

  /// Accumulates over K, and calls `after_box()` after each `kBoxColumns` columns.
  template <class AfterBox>
  __device__ void multiply(Sums& sums, const AfterBox& after_box) {
    if constexpr (kDense) {
      multiply_dense(sums, after_box);
    } else {
      multiply_quantized(sums, after_box);
    }
  }

  template <class AfterBox>
  __device__ void multiply_dense(Sums& sums, const AfterBox& after_box) {
    SourceRows<kRows> weight_rows;
    find_rows(weight_rows, tile_.get_row_count(),
              [&](int row) { return tile_.get_weight().template get_row<T>(tile_.get_first_row() + row); });
    run_pipeline([&](int step, int stage) { load_rows(weight_rows, step, stage, 0); },
                 [&](const std::byte* stage) {
                   if constexpr (kHopper) pin_accumulators(sums);
                   multiply_stage<T, kGroups, kHopper>(sums, warp_, get_shared_address(stage));
                   wait_for_sums<kHopper>(sums);
                   after_box();
                 });
  }

  /// Each warp loads and multiplies one strip. Outside the weight it multiplies stale data, whose sums are discarded.
  template <class AfterBox>
  __device__ void multiply_quantized(Sums& sums, const AfterBox& after_box) {
    const QuantizedMatrix weight = tile_.get_quantized_weight();
    const Floats<2> row_scales = load_row_scales(weight, get_strip());
    const int tile_offset = warp_ * weight.tile_bytes;
    const int copied_bytes = get_strip() < weight.get_strip_count() ? weight.tile_bytes : 0;
    const auto load_weights = [&](int step, int stage) {
      filled_[stage].template start_transfer<false>(
          {get_shared_address(get_stage(stage)) + tile_offset, weight.get_tile(get_strip(), step), copied_bytes}, {});
    };
    run_pipeline(load_weights, [&](const std::byte* stage) {
      const SharedAddress input = get_shared_address(stage) + params_.weight_bytes;
      if constexpr (kPath == WeightPath::scaled_sums) {
        dispatch_format(weight, [&]<class Format>(Format) {
          const auto load_input = make_box_loader<kTokens>(input);
          if (tile_.get_token_count() <= 8) {
            return multiply_quantized_tile<T, Format, 8>(sums, weight, stage + tile_offset, load_input);
          }
          multiply_quantized_tile<T, Format, kTokens>(sums, weight, stage + tile_offset, load_input);
        });
      } else {
#pragma unroll 1
        for (int box = 0; box < kBoxCount; ++box) {
          BoxFragments fragments;
          dispatch_format(weight, [&]<class Format>(Format) {
            const BoxDecoder<T, Format> decoder(weight, stage + tile_offset, box);
            if constexpr (kHopper) {
              decoder.scale_fragments(fragments);
            } else {
              decoder.dequantize_fragments(row_scales, fragments);
            }
          });
          if constexpr (kHopper) pin_accumulators(sums);
          multiply_fragments<T, kHopper>(sums, fragments, input + box * kBoxBytes);
          wait_for_sums<kHopper>(sums);
          after_box();
        }
      }
    });
    if constexpr (kPath == WeightPath::scaled_sums || kHopper) scale_rows(sums, row_scales);
  }

  /// Calls `load_weights(step, stage)` ahead of each step along K, and `multiply_step(stage_memory)` for each in order.
  template <class LoadWeights, class MultiplyStep>
  __device__ void run_pipeline(const LoadWeights& load_weights, const MultiplyStep& multiply_step) {
    const int stage_count = params_.stage_count;
    if (threadIdx.x < stage_count) filled_[threadIdx.x].initialize(kThreads);
    __syncthreads();

    const int step_count = ceil_div(tile_.get_depth(), kStepColumns);
    const int early_count = min(step_count, stage_count - 1);
    for (int step = 0; step < early_count; ++step) load_weights(step, step);
    wait_for_grid_dependency();
    SourceRows<kTokens> input_rows;
    find_rows(input_rows, tile_.get_token_count(), [&](int token) { return tile_.template get_input<T>(token); });
    const auto load_input = [&](int step, int stage) {
#pragma unroll
      for (int box = 0; box < kBoxCount; ++box) {
        load_rows(input_rows, step * kBoxCount + box, stage, get_weight_bytes(params_) + box * kBoxBytes);
      }
      filled_[stage].arrive_after_copies();
    };
    for (int step = 0; step < early_count; ++step) load_input(step, step);

    RingPosition ring;
    int free_stage = stage_count - 1;
#pragma unroll 1
    for (int step = 0; step < step_count; ++step) {
      filled_[ring.stage].wait(ring.parity);
      if constexpr (kHopper) fence_async_proxy();
      __syncthreads();  // Every warp has read the previous stage.
      if (const int next_step = step + early_count; next_step < step_count) {
        load_weights(next_step, free_stage);
        load_input(next_step, free_stage);
      }
      multiply_step(get_stage(ring.stage));
      free_stage = ring.stage;
      ring.advance(stage_count);
    }
  }

  /// Calls `visit(i, token, row)` for this lane's accumulators that are inside the tile.
  template <class Visit>
  __device__ void for_each_sum(const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < kSumCount; ++i) {
      const int token = get_accumulator_column(i);
      const int row = warp_ * 16 + get_accumulator_row(i);
      if (token < tile_.get_token_count() && row < tile_.get_row_count()) visit(i, token, row);
    }
  }

  const GroupedGemmParams& params_;
  ExpertTile<kRows> tile_;
  std::byte* ring_;
  Barrier* filled_;
  int warp_ = get_warp_index();
};

template <class T, int kTokens, int kGroups, bool kHopper, WeightPath kPath, bool kFixedPoint>
__global__ void __launch_bounds__(128 * kGroups, kFixedPoint ? 1 : (kPath == WeightPath::scaled_sums ? 4 : 2))
    grouped_gemm_kernel(const __grid_constant__ GroupedGemmParams params) {
  if constexpr (!kHopper || kCompilingForHopper) {
    GroupedGemmBlock<T, kTokens, kGroups, kHopper, kPath> block(params, get_dynamic_shared_memory());
    if constexpr (kFixedPoint) {
      block.run_fixed_point();
    } else {
      block.run();
    }
  }
}

/// A row of a quantized weight from `first_column` on, as an operand of `multiply_in_block`.
struct QuantizedRowVector {
  QuantizedRow row;
  int first_column;

  /// Inlining the decoders of all formats at each use would take minutes to compile.
  __device__ __attribute__((noinline)) Floats<2> load_pair(int index, int depth) const {
    if (index >= depth) return {};
    const Floats<2> pair = row.load_elements<2>(first_column + index);
    return {{pair.values[0], index + 1 < depth ? pair.values[1] : 0}};
  }
  template <class T>
  __device__ std::uint32_t load_word(int index, int depth) const {
    const Floats<2> pair = load_pair(index, depth);
    return pack_pair<T>(pair.values[0], pair.values[1]);
  }
};

constexpr int kSimpleTileTokens = 16;

/// For f32, and for quantized weights that are not streamable. It has no pipeline.
template <class T>
__global__ void __launch_bounds__(kSimpleGemmThreads)
    simple_grouped_gemm_kernel(const __grid_constant__ GroupedGemmParams params) {
  using Tile = ExpertTile<kSimpleGemmTileColumns>;
  __shared__ Floats<4> staged_sums[kSimpleTileTokens * Tile::kSumsStride / 4];
  const Tile tile(params);
  wait_for_grid_dependency();
  if (tile.empty()) return;
  const QuantizedMatrix& quantized = tile.get_quantized_weight();
  const auto multiply = [&](int first_column, int depth, const auto& emit) {
    const auto multiply_by = [&](const auto& get_weight_row) {
      multiply_in_block<T, kSimpleTileTokens / 8>(
          tile.get_row_count(), tile.get_token_count(), depth, get_weight_row,
          [&](int token) { return RowVector<T>{tile.template get_input<T>(token) + first_column}; }, emit);
    };
    if (quantized.encoding == WeightEncoding::dense) {
      const Matrix& weight = tile.get_weight();
      return multiply_by(make_row_accessor(weight.get_row<T>(tile.get_first_row()) + first_column, weight.stride));
    }
    multiply_by([&](int row) { return QuantizedRowVector{{quantized, tile.get_first_row() + row}, first_column}; });
  };

  if (params.sums.row_count == 0) {
    auto* const sums = reinterpret_cast<float*>(staged_sums);
    multiply(0, tile.get_depth(), [&](int row, int token, float sum) { sums[token * Tile::kSumsStride + row] = sum; });
    __syncthreads();
    return tile.template apply_epilogue<T>(sums);
  }
  tile.add_fixed_point_bias();
  for (int column = 0; column < tile.get_depth(); column += kExpertBlockSize) {
    multiply(column, min(kExpertBlockSize, tile.get_depth() - column), [&](int row, int token, float sum) {
      const int step_row = tile.get_step_row(token);
      atomicAdd(get_sum_address(params.sums, step_row, tile.get_first_row() + row), to_fixed_point(sum));
      if (is_out_of_range(sum)) flag_overflow(params.sums, step_row, tile.get_first_row() + row);
    });
  }
}

/// Every launch has a block, even if all experts are empty, because `ExpertTile` relies on the gate-up kernel's wait.
dim3 get_grouped_grid(const GroupedGemmParams& params, int rows_per_tile) {
  const dim3 grid(std::max(1, ceil_div(params.epilogue.get_width(), rows_per_tile)), params.sorted.tile_count);
  return grid;
}

/// The kinds of weights that a layer's experts have.
struct ExpertFormats {
  explicit ExpertFormats(std::span<const Expert> experts) {
    for (const Expert& expert : experts) {
      for (const Weight* weight : {expert.gate_up, expert.down}) {
        const QuantizedMatrix& matrix = DeviceWeight::get_quantized_matrix(*weight);
        has_dense |= !weight->get_format().is_quantized();
        is_streamable &= matrix.is_streamable() && matrix.column_order == nullptr;
        max_tile_bytes = std::max(max_tile_bytes, matrix.tile_bytes);
      }
    }
  }

  bool has_quantized() const { return max_tile_bytes > 0; }

  bool has_dense = false;
  bool is_streamable = true;
  int max_tile_bytes = 0;
};

template <class T>
void launch_simple_grouped_gemm(CudaStream& stream, const ExpertFormats& /*formats*/, const GroupedGemmParams& params) {
  launch(stream, simple_grouped_gemm_kernel<T>, {get_grouped_grid(params, kSimpleGemmTileColumns), kSimpleGemmThreads},
         params);
}

template <class T, int kTokens, int kGroups, bool kHopper, WeightPath kPath>
void launch_grouped_blocks(CudaStream& stream, const ExpertFormats& formats, GroupedGemmParams params) {
  using Block = GroupedGemmBlock<T, kTokens, kGroups, kHopper, kPath>;
  constexpr int kBarrierBytes = kMaxStreamStages * sizeof(Barrier);
  const DeviceProperties& device = stream.get_properties();
  const dim3 blocks = get_grouped_grid(params, Block::kRows);
  // A decode leaves half of each SM to the next kernel, and its own blocks share the other half if they must.
  const int capacity = kGroups > 1 ? device.shared_per_pair
                                   : get_decode_gemm_shared_bytes(device) /
                                         (static_cast<int>(blocks.x * blocks.y) > device.sm_count ? 2 : 1);
  params.weight_bytes = round_up(Block::kRows / kStripRows * formats.max_tile_bytes, kSwizzleBytes);
  const int stage_bytes = Block::get_stage_bytes(params);
  const auto useful_count = static_cast<int>(ceil_div(params.input.column_count, Block::kStepColumns)) + 1;
  params.stage_count = std::clamp(std::min(useful_count, (capacity - kBarrierBytes) / stage_bytes),
                                  int{Block::kMinStageCount}, int{kMaxStreamStages});
  auto kernel = grouped_gemm_kernel<T, kTokens, kGroups, kHopper, kPath, false>;
  if constexpr (kTokens <= 64 && (Block::kDense || (kPath == WeightPath::dequantized && !kHopper))) {
    if (params.sums.row_count > 0) kernel = grouped_gemm_kernel<T, kTokens, kGroups, kHopper, kPath, true>;
  }
  launch(stream, kernel, {blocks, Block::kThreads, params.stage_count * stage_bytes + kBarrierBytes}, params);
}

template <class T, int kTokens, int kGroups, bool kHopper, WeightPath kPath>
void launch_grouped_gemm(CudaStream& stream, const ExpertFormats& formats, const GroupedGemmParams& params) {
  if (formats.has_dense)
    launch_grouped_blocks<T, kTokens, kGroups, kHopper, WeightPath::dense>(stream, formats, params);
  if (kPath != WeightPath::dense && formats.has_quantized()) {
    launch_grouped_blocks<T, kTokens, kGroups, kHopper && kPath != WeightPath::scaled_sums, kPath>(stream, formats,
                                                                                                   params);
  }
}

struct GroupedGemmKernel {
  int tile_size;  ///< In assignments.
  void (*launch)(CudaStream&, const ExpertFormats&, const GroupedGemmParams&);
};

/// Selects a tile that is likely to hold all assignments of an expert.
template <class T, bool kHopper>
GroupedGemmKernel select_pipelined_kernel(const ExpertsOp& op, const ExpertFormats& formats) {
  const Index mean_count = op.routes.get_assignment_count() / std::ssize(op.experts);
  if (op.routes.row_count <= 16 || mean_count <= 8) {
    constexpr WeightPath kExactPath = kHopper ? WeightPath::dense : WeightPath::dequantized;
    if (op.is_fixed_point()) return {16, launch_grouped_gemm<T, 16, 1, kHopper, kExactPath>};
    return {16, launch_grouped_gemm<T, 16, 1, kHopper, WeightPath::scaled_sums>};
  }
  // Two quantized stages of 128 tokens exceed the shared memory of some GPUs.
  if (mean_count <= 48 || op.is_fixed_point() || (!kHopper && formats.has_quantized())) {
    return {64, launch_grouped_gemm<T, 64, 2, kHopper, WeightPath::dequantized>};
  }
  return {128, launch_grouped_gemm < T, 128, 2, kHopper, kHopper ? WeightPath::dequantized : WeightPath::dense > };
}

GroupedGemmKernel select_grouped_kernel(const DeviceProperties& device, const ExpertsOp& op,
                                        const ExpertFormats& formats) {
  // Another shard of quantized experts may need the simple kernel, so exact results use its instruction, mma.sync.
  const bool uses_wgmma = device.hopper && !(op.is_fixed_point() && formats.has_quantized());
  GroupedGemmKernel kernel{};
  dispatch_type(op.input.type, [&]<class T>(T) {
    kernel = {kSimpleTileTokens, launch_simple_grouped_gemm<T>};
    if constexpr (!std::is_same_v<T, float>) {
      if (!formats.is_streamable) return;
      kernel =
          uses_wgmma ? select_pipelined_kernel<T, true>(op, formats) : select_pipelined_kernel<T, false>(op, formats);
    }
  });
  return kernel;
}

}  // namespace

Buffer upload_expert_table(Backend& backend, std::span<const Expert> experts) {
  std::vector<ExpertMatrix> table;
  for (const Expert& expert : experts) {
    for (const auto& [weight, bias] :
         {std::pair{expert.gate_up, expert.gate_up_bias}, {expert.down, expert.down_bias}}) {
      table.push_back({DeviceWeight::get_matrix(*weight), DeviceWeight::get_quantized_matrix(*weight), bias});
    }
  }
  return backend.upload<ExpertMatrix>(table);
}

void run_experts(CudaStream& stream, const ExpertsOp& op) {
  const ExpertFormats formats(op.experts);
  const GroupedGemmKernel kernel = select_grouped_kernel(stream.get_properties(), op, formats);
  if (op.is_fixed_point()) zero_sums(stream, op.sums, 0);
  const SortedAssignments sorted =
      sort_assignments(stream, op.routes, static_cast<int>(op.experts.size()), kernel.tile_size);
  const auto* const table = reinterpret_cast<const ExpertMatrix*>(op.table);
  const DeviceEpilogue activate(ActivationEpilogue{op.activation, true, op.intermediate, op.swiglu}, nullptr,
                                2 * op.intermediate.column_count);
  kernel.launch(stream, formats, {table, op.routes, sorted, false, op.input, activate, {}});
  const DeviceEpilogue store(StoreEpilogue{op.expert_outputs}, nullptr, op.input.column_count);
  kernel.launch(stream, formats, {table, op.routes, sorted, true, op.intermediate, store, op.sums});
  if (!op.is_fixed_point()) sum_slots(stream, op.expert_outputs, op.output);
}

}  // namespace rankwise::cuda
