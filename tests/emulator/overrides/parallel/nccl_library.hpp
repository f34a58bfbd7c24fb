#pragma once

// Binds the communicator's imports to the emulator's NCCL instead of loading the library.

#include "core/shared_library.hpp"

namespace rankwise {
inline namespace emulated {

using cuda::SharedLibrary;

inline SharedLibrary load_nccl(bool /*is_single_host*/) { return SharedLibrary("libnccl.so.2"); }

}  // namespace emulated
}  // namespace rankwise
