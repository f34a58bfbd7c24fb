#pragma once

// Binds the CUDA backend's imports from libcuda and cuBLAS to the emulator's functions instead of loading the
// libraries.

#include <string_view>

namespace rankwise::cuda {

struct SharedLibrary {
  explicit SharedLibrary(std::string_view /*name*/) {}
};

}  // namespace rankwise::cuda

#define RANKWISE_IMPORT(library, name) decltype(&::name) name = &::name
