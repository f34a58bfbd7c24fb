#pragma once

#include "kernels/backend.hpp"
#include "kernels/cpu/simd.hpp"
#include "kernels/cpu/thread_pool.hpp"

namespace rankwise::cpu {

/// Measures the peak bandwidth and FLOP rates of `pool`, in about a second. The `ranks_per_device` ranks together
/// allocate 8 times the last-level cache, and at least 256 MiB; each allocates at least twice that cache, and 32 MiB
/// per thread.
HardwareLimits measure_limits(const Simd& simd, ThreadPool& pool, int ranks_per_device, bool exact);

}  // namespace rankwise::cpu
