#pragma once

// --quantize: quantizes the tensors of an unquantized model as they are read. A group's codes depend only on its own
// values, and groups are fixed in the tensor's global columns, so they are the same at any tp_size.

#include <memory>
#include <string_view>

#include "loader/weight_source.hpp"

namespace rankwise {

/// Returns the value of --quantize that selects `encoding`, which is "none" for `dense`.
std::string_view get_encoding_name(WeightEncoding encoding);

/// `encoding` is `fp8_e4m3`, `int8` or `int4`.
QuantizationConfig make_online_config(WeightEncoding encoding);

/// Returns null if the tensor stays dense. `config` is from `make_online_config`. `source` must outlive the result.
std::shared_ptr<const QuantizedTensor> make_online_tensor(const WeightSource& source, const QuantizationConfig& config,
                                                          const TensorRequest& request);

}  // namespace rankwise
