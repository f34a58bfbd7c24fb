// Selects the kernel for a GEMM with a quantized weight. The rates are estimates from the instruction counts and from
// an H100's specification, in cycles of one SM.

#include <algorithm>
#include <limits>
#include <optional>
#include <utility>
#include <variant>

#include "kernels/cuda/common/launches.hpp"
#include "kernels/cuda/gemm/gemm.hpp"
#include "kernels/cuda/gemm/weights.hpp"

namespace rankwise::cuda {
namespace {

constexpr double kLaunchCycles = 5000;
constexpr double kMemoryBytesPerCycle = 13;
constexpr double kDenseMultiplicationsPerCycle = 1700;
constexpr double kStreamedWeightsPerCycle = 16;  ///< With `kMaxStreamedRows` rows.
/// A larger weight has enough tiles for every SM, so it needs no dequantization buffer on Hopper.
constexpr Index kMaxDequantizedElementCount = 32 << 20;

Index get_element_count(const QuantizedMatrix& weight) { return Index{weight.row_count} * weight.column_count; }

double get_weights_per_sm(const DeviceProperties& device, const QuantizedMatrix& weight) {
  return static_cast<double>(get_element_count(weight)) / device.sm_count;
}

double estimate_streaming_cycles(const DeviceProperties& device, const QuantizedMatrix& weight, Index row_count) {
  return static_cast<double>(ceil_div(row_count, kMaxStreamedRows)) *
         (kLaunchCycles + get_weights_per_sm(device, weight) / kStreamedWeightsPerCycle);
}

/// Includes the dense GEMM that follows.
double estimate_dequantization_cycles(const DeviceProperties& device, const QuantizedMatrix& weight, Index row_count) {
  const double write_cycles = (2 + get_code_bits(weight.encoding) / 8.0) / kMemoryBytesPerCycle;
  const double gemm_cycles =
      std::max(2 / kMemoryBytesPerCycle, static_cast<double>(row_count) / kDenseMultiplicationsPerCycle);
  return 3 * kLaunchCycles + get_weights_per_sm(device, weight) * (write_cycles + gemm_cycles);
}

/// Runs the prologue, and returns the rest of `op`, with its input in the order of the weight's stored columns.
LinearOp prepare_input(CudaStream& stream, LinearOp op, const QuantizedMatrix& weight) {
  if (const auto prologue = std::exchange(op.prologue, std::nullopt)) add_norm(stream, *prologue);
  if (weight.column_order != nullptr) op.input = permute_columns(stream, op.input, weight.column_order);
  return op;
}

}  // namespace

bool avoids_dequantization(const DeviceProperties& device, const QuantizedMatrix& weight, DType dtype) {
  return device.hopper && dtype != DType::f32 && weight.is_streamable() &&
         get_element_count(weight) > kMaxDequantizedElementCount;
}

bool try_quantized_gemm(CudaStream& stream, const LinearOp& op, const PeerGroup& peers) {
  const DeviceProperties& device = stream.get_properties();
  const QuantizedMatrix& weight = DeviceWeight::get_quantized_matrix(*op.weight);
  if (!op.weight->get_format().is_quantized() || std::holds_alternative<FixedPointEpilogue>(op.epilogue) ||
      !supports_quantized_streaming_gemm(device, op, weight)) {
    return false;
  }
  if (const Index row_count = op.input.row_count; row_count > kMaxStreamedRows) {
    const double streaming_cycles = estimate_streaming_cycles(device, weight, row_count);
    const double dequantization_cycles = avoids_dequantization(device, weight, op.input.type)
                                             ? std::numeric_limits<double>::infinity()
                                             : estimate_dequantization_cycles(device, weight, row_count);
    const auto tiled = plan_quantized_tiled_gemm(device, op, weight);
    if (tiled &&
        kLaunchCycles + static_cast<double>(tiled->cycle_count) < std::min(streaming_cycles, dequantization_cycles)) {
      tiled->launch(stream, prepare_input(stream, op, weight), weight);
      return true;
    }
    if (dequantization_cycles < streaming_cycles) return false;
  }
  launch_quantized_streaming_gemm(stream, weight.column_order == nullptr ? op : prepare_input(stream, op, weight),
                                  weight, peers);
  return true;
}

}  // namespace rankwise::cuda
