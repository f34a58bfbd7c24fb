#pragma once

namespace rankwise::testing {

/// True in a program whose CUDA backend runs on tests/emulator, which sets it before `main`.
inline bool is_gpu_emulated = false;

/// Returns `emulated` on the emulator, which is too slow for a GPU's shapes, and `native` otherwise.
template <class T>
T select_size(const T& native, const T& emulated) {
  return is_gpu_emulated ? emulated : native;
}

}  // namespace rankwise::testing
