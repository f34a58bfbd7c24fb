// GEMMs whose reduction blocks are summed in fixed point. In both kernels, a reduction block is one chain of
// `multiply_add` from its first column, with the weight as the left operand, so the choice of kernel changes no bit.
// Integer addition is associative, so thread blocks may divide the reduction blocks in any way.

#include "kernels/cuda/gemm/block_gemm.cuh"
#include "kernels/cuda/gemm/fixed_point.cuh"
#include "kernels/cuda/gemm/gemm_pipeline.cuh"

namespace rankwise::cuda {
namespace {

constexpr int kZeroSumsThreads = 256;

/// Returns the first column, from `column` on, at which a reduction block starts or the last one ends.
constexpr Index find_next_boundary(const ReductionBlocks& blocks, Index column, Index columns) {
  if (column >= columns) return columns;
  if (column > blocks.boundary_column) {
    return std::min(columns, blocks.boundary_column + round_up(column - blocks.boundary_column, blocks.second_size));
  }
  return column == 0 ? 0 : std::min(blocks.boundary_column, round_up(column, blocks.size));
}

__global__ void zero_sums_kernel(FixedPointSums sums, Index first) {
  chain_grid_dependency();
  const Index word = first + Index{blockIdx.y} * kZeroSumsThreads + threadIdx.x;
  if (word < sums.get_stride()) sums.get_row(blockIdx.x)[word] = 0;
}

/// A thread block computes the reduction blocks that start in its split of the columns.
template <class T>
__global__ void __launch_bounds__(kSimpleGemmThreads)
    simple_fixed_point_kernel(Matrix input, Matrix weight, FixedPointEpilogue epilogue) {
  chain_grid_dependency();
  const Range split_columns = partition_evenly(input.column_count, blockIdx.z, gridDim.z);
  for (Index first = find_next_boundary(epilogue.blocks, split_columns.begin, input.column_count);
       first < split_columns.end;) {
    const Range block = epilogue.blocks.get_block_at(first, input.column_count);
    multiply_tile<T>(input.slice_columns(block), weight.slice_columns(block), [&](int row, int column, float sum) {
      atomicAdd(get_sum_address(epilogue.sums, row, column), to_fixed_point(sum));
      if (is_out_of_range(sum)) flag_overflow(epilogue.sums, row, column);
    });
    first = block.end;
  }
}

struct FixedPointParams {
  PipelineConfig pipeline;
  FixedPointEpilogue epilogue;
};

/// For reduction blocks that start at multiples of 16 columns. A warp accumulates 16 rows of the weight.
template <class T, int kTokens, int kGroups, bool kHopper>
class FixedPointBlock {
 public:
  using Pipeline = GemmPipeline<T, kTokens, kGroups, (kGroups > 1), kHopper>;
  static constexpr int kThreads = Pipeline::kMmaThreads + kWarpSize;

  /// `columns` are whole reduction blocks.
  __device__ FixedPointBlock(const FixedPointParams& params, const TmaDescriptors& descriptors, std::byte* memory,
                             Range columns)
      : params_(params),
        begin_(static_cast<int>(columns.begin)),
        end_(static_cast<int>(columns.end)),
        pipeline_(params.pipeline, descriptors, memory,
                  *reinterpret_cast<PipelineBarriers*>(memory + params.pipeline.stage_count * Pipeline::kStageBytes),
                  begin_ / kBoxColumns, ceil_div(end_, kBoxColumns)) {}

  __device__ void run() {
    const bool is_loader = warp_ == Pipeline::kMmaThreads / kWarpSize;
    if (is_loader) pipeline_.initialize();
    __syncthreads();
    if (is_loader) return pipeline_.load_stages();
    pipeline_.wait_for_input();
    for (int tile = Pipeline::get_first_tile(); tile < params_.pipeline.tile_count;
         tile += Pipeline::get_tile_stride()) {
      multiply_weight_tile(tile);
    }
  }

 private:
  static constexpr int kSums = kTokens / 2;

  __device__ int get_block_end(int first) const {
    return static_cast<int>(params_.epilogue.blocks.get_block_at(first, end_).end);
  }

  __device__ void multiply_weight_tile(int tile) {
    FixedPointWord totals[kSums] = {};
    float block[kSums] = {};
    int block_end = get_block_end(begin_);
#pragma unroll 1
    for (int step = pipeline_.get_first_step(); step < pipeline_.get_end_step(); ++step) {
      const SharedAddress stage = pipeline_.wait_for_stage(ring_);
#pragma unroll 1
      for (int column = max(begin_, step * kBoxColumns); column < min(end_, (step + 1) * kBoxColumns); column += 16) {
        multiply(block, stage, column % kBoxColumns / 8);
        if (column + 16 < block_end) continue;
        add_fixed_point(tile, block, totals);
        block_end = get_block_end(block_end);
      }
      __syncwarp();
      pipeline_.release_stage(ring_.stage);
      ring_.advance(params_.pipeline.stage_count);
    }
    for_each_sum(tile, [&](int i, int row, int column) {
      FixedPointWord* const word = get_sum_address(params_.epilogue.sums, row, column);
      if (gridDim.y == 1) {
        *word = totals[i];
      } else {
        atomicAdd(word, totals[i]);
      }
    });
  }

  /// Multiplies the eight columns of `chunk`, and the next eight.
  __device__ void multiply(float (&block)[kSums], SharedAddress stage, int chunk) const {
    const int lane = get_lane_index();
    const Fragment weights = load_tiles(stage + get_swizzled_offset(warp_ * 16 + lane % 16, chunk + lane / 16));
#pragma unroll
    for (int token = 0; token < kTokens; token += 16) {
      const Fragment x = load_tiles(stage + Pipeline::kWeightBytes +
                                    get_swizzled_offset(token + lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2));
      multiply_add<T>(&block[token / 2], weights, x.words[0], x.words[1]);
      multiply_add<T>(&block[token / 2 + 4], weights, x.words[2], x.words[3]);
    }
  }

  /// Adds `block` to `totals`, and zeroes it.
  __device__ void add_fixed_point(int tile, float (&block)[kSums], FixedPointWord (&totals)[kSums]) const {
    bool has_overflow = false;
#pragma unroll
    for (int i = 0; i < kSums; ++i) has_overflow |= is_out_of_range(block[i]);
    if (has_overflow) {
      for_each_sum(tile, [&](int i, int row, int column) {
        if (is_out_of_range(block[i])) flag_overflow(params_.epilogue.sums, row, column);
      });
    }
#pragma unroll
    for (int i = 0; i < kSums; ++i) totals[i] += to_fixed_point(std::exchange(block[i], 0.0F));
  }

  /// Calls `visit(i, row, column)` for this lane's accumulators that are inside the result.
  template <class Visit>
  __device__ void for_each_sum(int tile, const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const int column = tile * Pipeline::kTileRows + warp_ * 16 + get_accumulator_row(i);
      if (get_accumulator_column(i) < pipeline_.get_token_count() && column < params_.epilogue.sums.column_count) {
        visit(i, Pipeline::get_first_token() + get_accumulator_column(i), column);
      }
    }
  }

  const FixedPointParams& params_;
  int begin_;
  int end_;
  Pipeline pipeline_;
  int warp_ = get_warp_index();
  RingPosition ring_;
};

template <class T, int kTokens, int kGroups, bool kHopper>
__global__ void __launch_bounds__(FixedPointBlock<T, kTokens, kGroups, kHopper>::kThreads, 1)
    fixed_point_kernel(const __grid_constant__ FixedPointParams params,
                       const __grid_constant__ TmaDescriptors descriptors) {
  std::byte* const shared = get_dynamic_shared_memory();
  launch_dependent_grid();
  const auto get_split_start = [&](Index split) {
    return find_next_boundary(params.epilogue.blocks, split * params.pipeline.steps_per_split * kBoxColumns,
                              params.pipeline.input.column_count);
  };
  const Range columns{get_split_start(blockIdx.y), get_split_start(blockIdx.y + 1)};
  if (columns.empty()) return wait_for_grid_dependency();
  if constexpr (!kHopper || kCompilingForHopper) {
    FixedPointBlock<T, kTokens, kGroups, kHopper>(params, descriptors, shared, columns).run();
  }
}

template <class T, int kTokens, int kGroups, bool kHopper>
void launch_fixed_point_blocks(CudaStream& stream, const Matrix& input, const Matrix& weight,
                               const FixedPointEpilogue& epilogue) {
  using Kernel = FixedPointBlock<T, kTokens, kGroups, kHopper>;
  using Pipeline = Kernel::Pipeline;
  constexpr int kExtraBytes = sizeof(PipelineBarriers);
  const PipelineConfig pipeline =
      Pipeline::make_config(stream.get_properties(), weight, input, kExtraBytes, stream.get_properties().sm_count);
  const Grid grid{Pipeline::get_grid(stream.get_properties(), pipeline), Kernel::kThreads,
                  pipeline.stage_count * Pipeline::kStageBytes + kExtraBytes};
  zero_sums(stream, epilogue.sums, grid.blocks.y > 1 ? 0 : epilogue.sums.column_count);
  launch(stream, fixed_point_kernel<T, kTokens, kGroups, kHopper>, grid, {pipeline, epilogue},
         Pipeline::make_descriptors(pipeline));
}

template <class T, bool kHopper>
auto select_fixed_point_launcher(Index rows) {
  return rows <= 16 ? launch_fixed_point_blocks<T, 16, 1, kHopper> : launch_fixed_point_blocks<T, 64, 2, kHopper>;
}

bool can_stream(const Matrix& input, const ReductionBlocks& blocks) {
  const bool second_size_fits = blocks.boundary_column >= input.column_count ||
                                (blocks.boundary_column % 16 == 0 && blocks.second_size % 16 == 0);
  return input.type != DType::f32 && input.column_count > 0 && blocks.size % 16 == 0 && second_size_fits;
}

}  // namespace

void zero_sums(CudaStream& stream, const FixedPointSums& sums, Index first) {
  launch(stream, zero_sums_kernel,
         {dim3(sums.row_count, ceil_div(sums.get_stride() - first, kZeroSumsThreads)), kZeroSumsThreads}, sums, first);
}

void launch_fixed_point_gemm(CudaStream& stream, const Matrix& input, const Matrix& weight,
                             const FixedPointEpilogue& epilogue) {
  if (can_stream(input, epilogue.blocks)) {
    return dispatch_half_type(weight.type, [&]<class T>(T) {
      const auto select_launcher =
          stream.get_properties().hopper ? select_fixed_point_launcher<T, true> : select_fixed_point_launcher<T, false>;
      select_launcher(input.row_count)(stream, input, weight, epilogue);
    });
  }
  constexpr Index kSplitColumns = 512;
  zero_sums(stream, epilogue.sums, 0);
  if (input.column_count == 0) return;
  const Grid grid = get_simple_gemm_grid(input, weight, ceil_div(input.column_count, kSplitColumns));
  dispatch_type(weight.type,
                [&]<class T>(T) { launch(stream, simple_fixed_point_kernel<T>, grid, input, weight, epilogue); });
}

}  // namespace rankwise::cuda
