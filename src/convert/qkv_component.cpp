#include "convert/qkv_component.hpp"

namespace rankwise {
namespace {

/// Returns the element of `matrix` that the checkpoint stores at (`row`, `column`).
auto& get_stored_element(auto& matrix, const QkvComponent& component, Index row, Index column) {
  return component.is_transposed ? matrix.get_row(column)[row] : matrix.get_row(row)[column];
}

}  // namespace

std::vector<QkvComponent> list_qkv_components(const AttentionSpec& attention) {
  const auto* const low_rank = std::get_if<LowRankSpec>(&attention.variant);
  std::vector projections{attention.qkv};
  if (low_rank != nullptr) projections.insert(projections.end(), {low_rank->keys, low_rank->values});

  std::vector<QkvComponent> components;
  const auto append_segments = [&](const std::optional<WeightSpec>& weight) {
    if (!weight) return;
    for (const TensorSegment& segment : weight->segments) components.push_back({segment, weight->transposed});
  };
  for (const LinearSpec& projection : projections) append_segments(projection.weight);
  for (const LinearSpec& projection : projections) append_segments(projection.bias);
  if (attention.qk_norm && attention.qk_norm->is_cross_head()) append_segments(attention.qk_norm->weight);
  if (low_rank != nullptr) append_segments(low_rank->down.weight);
  return components;
}

DenseMatrix read_component(const WeightSource& source, const QkvComponent& component) {
  const WeightPlan plan = component.get_weight_plan();
  std::vector<float> stored(plan.row_count * plan.column_count);
  const Matrix full_tensor{stored.data(), DType::f32, plan.row_count, plan.column_count, plan.column_count};
  for (const SliceCopy& copy : plan.copies) {
    source.read(copy.tensor, copy.source, full_tensor.slice_rows(copy.target.rows).slice_columns(copy.target.columns));
  }
  DenseMatrix matrix(component.get_output_count(), std::ssize(stored) / component.get_output_count());
  for (Index row = 0; row < plan.row_count; ++row) {
    for (Index column = 0; column < plan.column_count; ++column) {
      get_stored_element(matrix, component, row, column) = full_tensor.get_row<float>(row)[column];
    }
  }
  return matrix;
}

void write_component(const DenseMatrix& matrix, const QkvComponent& component, const Matrix& tensor) {
  for (const SliceCopy& copy : component.get_weight_plan().copies) {
    const auto [rows, columns] = copy.target;
    const Matrix target = tensor.slice_rows(copy.source.rows).slice_columns(copy.source.columns);
    std::vector<float> row_values(columns.size());
    for (Index row = rows.begin; row < rows.end; ++row) {
      for (Index column = columns.begin; column < columns.end; ++column) {
        row_values[column - columns.begin] = get_stored_element(matrix, component, row, column);
      }
      convert_elements(row_values.data(), DType::f32, target.get_row(row - rows.begin), target.type,
                       target.column_count);
    }
  }
}

}  // namespace rankwise
