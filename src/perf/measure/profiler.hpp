#pragma once

#include <functional>
#include <span>

#include "parallel/rank.hpp"
#include "perf/model/hardware_profile.hpp"

namespace rankwise {

/// Calls `measure_seconds` for each of the ascending message `sizes`. A message that is slower than a larger one is
/// measured again, and is marked if it stays so.
std::vector<AllReduceCurve::Point> measure_curve_points(std::span<const Index> sizes,
                                                        const std::function<double(Index)>& measure_seconds);

/// Measures the backend's operation rates on all ranks concurrently, then the all-reduce time by message size.
/// Collective; takes a few seconds. With `use_cuda_graphs`, probes are captured in graphs, as decode steps are.
HardwareProfile measure_profile(const World& world, const Rank& rank, bool use_cuda_graphs);

}  // namespace rankwise
