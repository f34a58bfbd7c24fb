#pragma once

#include <cstddef>
#include <span>

#include "kernels/weight.hpp"

namespace rankwise {

/// An int4 group size is a multiple of the first, and at most the second.
inline constexpr Index kMinInt4GroupSize = 8;
inline constexpr Index kMaxInt4GroupSize = 32;

/// Quantizes each run of `group_size` values symmetrically to `fp8_e4m3`, `int8` or `int4`. Writes a byte to `codes`
/// for each value, and a scale that bf16 represents to `scales` for each group. The result does not depend on the
/// processor. Returns false if a value is not finite.
[[nodiscard]] bool quantize_groups(WeightEncoding encoding, std::span<const float> values, Index group_size,
                                   std::byte* codes, float* scales);

}  // namespace rankwise
