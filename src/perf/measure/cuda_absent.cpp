// Replaces cuda_event_timer.cpp in a build without CUDA.

#include "core/error.hpp"
#include "perf/measure/event_timer.hpp"

namespace rankwise {

std::unique_ptr<EventTimer> make_cuda_event_timer(Backend& /*backend*/) { fail("this build has no CUDA backend"); }

}  // namespace rankwise
