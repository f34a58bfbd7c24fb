#pragma once

#include "core/shared_library.hpp"

namespace rankwise {

/// Loads NCCL with its log on standard error. With `is_single_host`, every socket that it opens is on loopback.
SharedLibrary load_nccl(bool is_single_host);

}  // namespace rankwise
