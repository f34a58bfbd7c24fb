#pragma once

// Builds and runs a model without memory, values or a device, to list its weights or to count its work.

#include "loader/weight_source.hpp"
#include "parallel/rank.hpp"

namespace rankwise {

/// Has every tensor, and no values.
class ShapeOnlyWeights final : public WeightSource {
 public:
  using WeightSource::WeightSource;

  bool has_values() const override { return false; }
  void require_tensor(const std::string& /*tensor*/, const Shape& /*shape*/) const override {}
  void read(const std::string& /*tensor*/, const Slice2D& /*slice*/, const Matrix& /*target*/) const override {}
};

/// Returns a rank that validates operations, but allocates, computes and communicates nothing. Its backend's free
/// memory is the negated total of its live allocations.
Rank make_shape_only_rank(Shard shard, DType dtype = DType::f32, DType activation_type = DType::f32,
                          bool exact = false);

}  // namespace rankwise
