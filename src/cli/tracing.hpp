#pragma once

#include "cli/command_line.hpp"

namespace rankwise {

/// Wraps `run` so that, with `--trace`, a successful run also writes a timeline of each rank's operations.
Invocation::Handler wrap_with_tracing(Invocation::Handler run);

}  // namespace rankwise
