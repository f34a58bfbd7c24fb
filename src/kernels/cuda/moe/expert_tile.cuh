#pragma once

// What the blocks of both grouped GEMM kernels share: their operands, and their epilogue.

#include "kernels/cuda/gemm/epilogue.cuh"
#include "kernels/cuda/gemm/fixed_point.cuh"
#include "kernels/cuda/gemm/weights.hpp"
#include "kernels/cuda/moe/moe.hpp"

namespace rankwise::cuda {

/// An entry of the expert table, which has the gate-up weight and then the down weight of each expert.
struct ExpertMatrix {
  Matrix dense;  ///< Only the shape is valid if the weight is quantized.
  QuantizedMatrix quantized;
  const float* bias;
};

/// The grid of a grouped GEMM is [tiles of weight rows, tiles of assignments].
struct GroupedGemmParams {
  const ExpertMatrix* table;
  Routes routes;
  SortedAssignments sorted;
  /// The gate-up projection reads the step's rows, and writes the intermediate matrix in sorted order. The down
  /// projection reads that matrix, and writes a row for each assignment, or adds to `sums`.
  bool is_down;
  Matrix input;
  DeviceEpilogue epilogue;
  FixedPointSums sums;
  int stage_count = 0;
  int weight_bytes = 0;  ///< Of a stage of quantized weights.
};

/// One block's part of a grouped GEMM: `kRows` rows of an expert's weight, and that expert's tile of assignments,
/// whose members are called tokens.
template <int kRows>
class ExpertTile {
 public:
  /// The row stride of the f32 [tokens, kRows] sums that `apply_epilogue` takes. The padding avoids bank conflicts.
  static constexpr int kSumsStride = kRows + 4;

  /// The gate-up kernel lets the down kernel start only once the routing is complete. The latter can therefore find
  /// its expert, and prefetch the weight, before its own `wait_for_grid_dependency`.
  __device__ explicit ExpertTile(const GroupedGemmParams& params) : params_(params) {
    if (!params.is_down) wait_for_grid_dependency();
    launch_dependent_grid();
    const auto index = static_cast<int>(blockIdx.y);
    if (params.sorted.tiles == nullptr) {
      tile_ = {__ldcg(params.routes.expert_ids + index), index, 1};
    } else {
      const AssignmentTile& tile = params.sorted.tiles[index];
      tile_ = {__ldcg(&tile.expert_id), __ldcg(&tile.first_position), __ldcg(&tile.count)};
    }
    entry_ = params.table + 2 * tile_.expert_id + (params.is_down ? 1 : 0);
    weight_ = entry_->dense;
  }

  __device__ const Matrix& get_weight() const { return weight_; }
  __device__ const QuantizedMatrix& get_quantized_weight() const { return entry_->quantized; }
  __device__ bool is_quantized() const { return entry_->quantized.encoding != WeightEncoding::dense; }
  __device__ static int get_first_row() { return static_cast<int>(blockIdx.x) * kRows; }
  __device__ int get_row_count() const { return min(kRows, static_cast<int>(weight_.row_count) - get_first_row()); }
  __device__ int get_depth() const { return static_cast<int>(weight_.column_count); }
  __device__ int get_token_count() const { return tile_.count; }
  __device__ bool empty() const { return tile_.count == 0 || get_row_count() <= 0; }

  /// Returns the row of the step that `token` belongs to.
  __device__ int get_step_row(int token) const { return get_assignment(token) / params_.routes.slot_count; }
  template <class T>
  __device__ const T* get_input(int token) const {
    return params_.input.get_row<T>(params_.is_down ? tile_.first_position + token : get_step_row(token));
  }

  /// All threads of the block call this. `sums` is in shared memory.
  template <class T>
  __device__ void apply_epilogue(const float* sums) const {
    constexpr int kWidth = 8;
    const int row = static_cast<int>(threadIdx.x) % (kRows / kWidth) * kWidth;
    if (row >= get_row_count()) return;
#pragma unroll 1
    for (int token = threadIdx.x / (kRows / kWidth); token < tile_.count; token += blockDim.x / (kRows / kWidth)) {
      const int assignment = get_assignment(token);
      Floats<kWidth> y = load<kWidth>(sums + token * kSumsStride + row, get_row_count() - row);
      const float weight = params_.routes.weights[assignment];
      if (const float* const bias = entry_->bias; bias != nullptr) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          if (row + i < get_row_count())
            y.values[i] += (params_.is_down ? weight : 1) * bias[get_first_row() + row + i];
        }
      }
      const int output_row = params_.is_down ? assignment : tile_.first_position + token;
      params_.epilogue.finish<T>(params_.epilogue.prepare<T, kWidth>(output_row, get_first_row() + row), y, weight);
    }
  }

  /// Adds the weighted down bias to the fixed-point sums. All threads call this, after `wait_for_grid_dependency`.
  __device__ void add_fixed_point_bias() const {
    if (entry_->bias == nullptr) return;
    for (int i = threadIdx.x; i < tile_.count * get_row_count(); i += blockDim.x) {
      const int token = i / get_row_count();
      const int column = get_first_row() + i % get_row_count();
      const float term = params_.routes.weights[get_assignment(token)] * entry_->bias[column];
      atomicAdd(get_sum_address(params_.sums, get_step_row(token), column), to_fixed_point(term));
      if (is_out_of_range(term)) flag_overflow(params_.sums, get_step_row(token), column);
    }
  }

 private:
  __device__ int get_assignment(int token) const {
    const int position = tile_.first_position + token;
    return params_.sorted.assignments == nullptr ? position : params_.sorted.assignments[position];
  }

  const GroupedGemmParams& params_;
  AssignmentTile tile_;
  const ExpertMatrix* entry_;
  Matrix weight_;
};

}  // namespace rankwise::cuda
