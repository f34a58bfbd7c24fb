#pragma once

#include "kernels/cuda/common/device.cuh"

namespace rankwise::cuda {

inline constexpr int kNormVectorWidth = 8;
inline constexpr int kNormSlots = 2 * kWarpSize;  ///< Floats of shared memory that `AddNormRow::run` needs.

/// Returns true for an RMS norm without biases over whole vectors, which has a specialized kernel.
inline bool is_simple_rms_norm(const AddNormOp& op) {
  return op.norm.kind == NormKind::rms && op.norm.bias == nullptr && op.update_bias == nullptr &&
         op.update.column_count % kNormVectorWidth == 0;
}

/// One row of an AddNormOp, held in the registers of a block's first `thread_count` threads, `kChunks` chunks each.
template <class T, int kChunks, bool kSimple>
class AddNormRow {
 public:
  /// Reads only weights, so it may come before `wait_for_grid_dependency`.
  __device__ AddNormRow(const AddNormOp& op, Index row, int thread_count)
      : op_(op),
        thread_count_(thread_count),
        update_(op.update.get_row<T>(row)),
        residual_(op.residual.data != nullptr ? op.residual.get_row<T>(row) : nullptr),
        sum_(op.sum.get_row<T>(row)),
        inverse_width_(1 / static_cast<float>(op.update.column_count)),
        sum_scale_(op.get_sum_scale()) {
    for_each_chunk([&](int i, int column, int valid) {
      if (has_norm()) weights_[i] = load<kNormVectorWidth>(op.norm.weight + column, valid);
    });
  }

  __device__ void run(bool writes_sum, float* slots, T* output) {
    add(writes_sum);
    if (!has_norm()) {
      return for_each_chunk([&](int i, int column, int valid) { store(output + column, values_[i], valid); });
    }
    float mean = 0;
    if (!kSimple && op_.norm.kind == NormKind::layer) {
      mean = compute_mean([](float value) { return value; }, slots + kWarpSize);
    }
    const float variance = compute_mean([&](float value) { return (value - mean) * (value - mean); }, slots);
    const float scale = rsqrtf(variance + op_.norm.epsilon);
    for_each_chunk([&](int i, int column, int valid) {
      Floats<kNormVectorWidth> normed = load_bias(op_.norm.bias, column, valid);
#pragma unroll
      for (int j = 0; j < kNormVectorWidth; ++j) {
        normed.values[j] += (values_[i].values[j] - mean) * scale * weights_[i].values[j];
      }
      store(output + column, normed, valid);
    });
  }

 private:
  __device__ bool has_norm() const { return kSimple || op_.norm.kind != NormKind::none; }

  /// Without a bias, returns -0, whose addition the compiler removes.
  __device__ static Floats<kNormVectorWidth> load_bias(const float* vector, int column, int valid) {
    if (!kSimple && vector != nullptr) return load<kNormVectorWidth>(vector + column, valid);
    return {{-0.0F, -0.0F, -0.0F, -0.0F, -0.0F, -0.0F, -0.0F, -0.0F}};
  }

  __device__ void add(bool writes_sum) {
    // Issues all loads before the first use.
    Packed<T, kNormVectorWidth> updates[kChunks] = {};
    Packed<T, kNormVectorWidth> residuals[kChunks] = {};
    for_each_chunk([&](int i, int column, int /*valid*/) {
      updates[i] = load_packed<kNormVectorWidth>(update_ + column);
      if (residual_ != nullptr) residuals[i] = load_packed<kNormVectorWidth>(residual_ + column);
    });
    for_each_chunk([&](int i, int column, int valid) {
      const Floats<kNormVectorWidth> update = updates[i].unpack();
      const Floats<kNormVectorWidth> residual = residuals[i].unpack();
      values_[i] = load_bias(op_.update_bias, column, valid);
#pragma unroll
      for (int j = 0; j < kNormVectorWidth; ++j) {
        values_[i].values[j] += update.values[j] + residual.values[j];
        values_[i].values[j] *= sum_scale_;
      }
      if (writes_sum) store(sum_ + column, values_[i], valid);
    });
  }

  template <class Term>
  __device__ float compute_mean(const Term& term, float* slots) const {
    float total = 0;
    for_each_chunk([&](int i, int /*column*/, int valid) {
      float chunk = 0;
#pragma unroll
      for (int j = 0; j < kNormVectorWidth; ++j) chunk += j < valid ? term(values_[i].values[j]) : 0;
      total += chunk;
    });
    return reduce_threads(total, Sum{}, slots, thread_count_) * inverse_width_;
  }

  template <class Visit>
  __device__ void for_each_chunk(const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const int column = (i * thread_count_ + static_cast<int>(threadIdx.x)) * kNormVectorWidth;
      const int valid = static_cast<int>(op_.update.column_count) - column;
      if (valid > 0) visit(i, column, kSimple ? kNormVectorWidth : valid);
    }
  }

  const AddNormOp& op_;
  int thread_count_;
  const T* update_;
  const T* residual_;
  T* sum_;
  float inverse_width_;
  float sum_scale_;
  Floats<kNormVectorWidth> weights_[kChunks];
  Floats<kNormVectorWidth> values_[kChunks];
};

}  // namespace rankwise::cuda
