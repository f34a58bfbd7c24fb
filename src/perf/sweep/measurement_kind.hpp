#pragma once

#include <cstdint>

namespace rankwise::perf {

/// How a value was obtained. Tables and charts style each kind differently.
enum class MeasurementKind : std::uint8_t {
  measured,
  oversubscribed,  ///< Measured, but ranks were time-sliced on a core or a GPU.
  unreliable,      ///< Measured, but it kept a `TimingWarning` after it was measured again.
  projected,       ///< One rank was measured, and communication was modeled.
  predicted,       ///< Nothing was measured; the value comes from the cost model.
  failed,
};

constexpr bool is_modeled(MeasurementKind kind) {
  return kind == MeasurementKind::projected || kind == MeasurementKind::predicted;
}

}  // namespace rankwise::perf
