#pragma once

#include <limits>

#include "kernels/weight.hpp"

namespace rankwise {

inline constexpr Index kFullExtent = std::numeric_limits<Index>::max();

/// The elements of an [outputs, inputs] weight that share one stored value. Blocks at its edges may be partial.
struct BlockShape {
  Index row_count = kFullExtent;
  Index column_count = kFullExtent;

  auto operator<=>(const BlockShape&) const = default;
};

/// How one tensor is quantized, independent of its storage. `WeightFormat` defines the fields that it shares.
struct QuantizationScheme {
  WeightEncoding encoding = WeightEncoding::fp8_e4m3;
  BlockShape block;  ///< Of one scale.
  ScaleType scale_type = ScaleType::f32;
  bool has_zero_points = false;
  bool has_activation_order = false;  ///< The config declares that a group's columns are not contiguous.
  bool allows_quantized_input = false;

  auto operator<=>(const QuantizationScheme&) const = default;
};

}  // namespace rankwise
