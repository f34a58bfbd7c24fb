#pragma once

#include <memory>
#include <vector>

#include "kernels/cuda/gemm/quantized_matrix.hpp"
#include "kernels/cuda/gemm/weight_memory.hpp"

namespace rankwise::cuda {

/// A dense weight is a row-major matrix, as both cuBLAS and the streaming kernels read it. A quantized weight has the
/// layout of quantized_matrix.hpp, and can be dequantized to such a matrix, so that every dense kernel applies to it.
class DeviceWeight final : public Weight {
 public:
  DeviceWeight(Index row_count, Index column_count, const WeightFormat& format, DType dtype, int gpu,
               WeightMemory& memory);

  /// Only the shape is valid if `weight` is quantized.
  static const Matrix& get_matrix(const Weight& weight) { return static_cast<const DeviceWeight&>(weight).matrix_; }
  static const QuantizedMatrix& get_quantized_matrix(const Weight& weight) {
    return static_cast<const DeviceWeight&>(weight).quantized_;
  }
  /// Returns the matrix of any weight. For a quantized one it enqueues the dequantization, whose result is valid for
  /// the work that is enqueued before the next call.
  static Matrix materialize(CudaStream& stream, const Weight& weight);
  /// Returns the target of `materialize`, which the first call allocates.
  std::byte* get_dequantization_buffer() const;

 private:
  /// Sets the sizes in `quantized_`, and returns its `column_slots`.
  std::vector<std::int32_t> plan_quantized_layout();
  void allocate_quantized_matrix();
  void store_rows(const Matrix& source, std::span<const std::int32_t> targets) override;
  void store_quantized_rows(const QuantizedRows& source, std::span<const std::int32_t> targets) override;

  int gpu_;
  WeightMemory& memory_;
  Matrix matrix_;
  QuantizedMatrix quantized_;
  std::vector<std::int32_t> slot_groups_;   ///< The group of each scale slot.
  std::vector<std::int32_t> column_order_;  ///< Empty unless the columns are stored sorted by group.
  std::shared_ptr<std::byte> storage_;
  mutable std::shared_ptr<std::byte> dequantized_;
};

}  // namespace rankwise::cuda
