#pragma once

// Reads and writes a layer's Q, K and V independently of how the checkpoint fuses or transposes them.

#include <vector>

#include "convert/dense_matrix.hpp"
#include "layers/attention/attention_spec.hpp"
#include "loader/weight_source.hpp"

namespace rankwise {

/// The weight, bias or norm of one layer's Q, K or V. It may be a segment of a fused checkpoint tensor.
struct QkvComponent {
  TensorSegment segment;
  bool is_transposed = false;

  WeightPlan get_weight_plan() const { return plan_weight({{segment}}, {}); }
  Index get_output_count() const { return segment.get_local_range({}).size(); }
};

/// Indices into the result of `list_qkv_components`.
inline constexpr std::size_t kKeyComponent = 1;
inline constexpr std::size_t kValueComponent = 2;

/// Returns, in order: the Q, K and V weights, any biases, any norms that span all heads, and any down projection.
std::vector<QkvComponent> list_qkv_components(const AttentionSpec& attention);

/// Returns `component` as [output_count, input_count], with the heads in order.
DenseMatrix read_component(const WeightSource& source, const QkvComponent& component);

/// The inverse of `read_component`. `tensor` is the entire checkpoint tensor that contains `component`.
void write_component(const DenseMatrix& matrix, const QkvComponent& component, const Matrix& tensor);

}  // namespace rankwise
