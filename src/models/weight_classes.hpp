#pragma once

#include <optional>
#include <vector>

#include "loader/quantization/quantization_config.hpp"
#include "parallel/weight_plan.hpp"

namespace rankwise {

/// Weights that have the same size on each rank. Tens of thousands of expert matrices form a few classes.
struct WeightClass {
  WeightSpec representative;
  Index weight_count = 0;
};

/// The classes are valid for `tp_size` ranks.
std::vector<WeightClass> classify_weights(std::vector<WeightSpec> weights,
                                          const std::optional<QuantizationConfig>& quantization, int tp_size);

}  // namespace rankwise
