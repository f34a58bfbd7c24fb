#pragma once

#include <memory>
#include <string>

#include "loader/quantization/quantized_tensor.hpp"

namespace rankwise {

/// Returns random codes with constant scales, which depend on `name` and not on the partition.
std::shared_ptr<const QuantizedTensor> make_random_tensor(const std::string& name, const QuantizationScheme& scheme,
                                                          Index column_count);

}  // namespace rankwise
