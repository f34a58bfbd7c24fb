#pragma once

#include "parallel/rank.hpp"

namespace rankwise {

/// Wraps the rank's communicator, so that the backend's observer, whenever it has one, also sees the collectives. Call
/// it before layers are built, since they keep a pointer to the communicator. Further calls have no effect.
void observe_collectives(Rank& rank);

}  // namespace rankwise
