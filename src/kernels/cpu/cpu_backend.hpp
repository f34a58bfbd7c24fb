#pragma once

#include <cstdint>
#include <memory>

#include "kernels/backend.hpp"

namespace rankwise {

/// The newest x86 instruction set that the kernels may use. It has no effect on other architectures.
enum class InstructionSet : std::uint8_t { best, avx512, avx2, baseline };

struct CpuOptions {
  InstructionSet instruction_set = InstructionSet::best;
  bool exact = false;  ///< See `Backend::is_exact`. Without it, only chunked linear attention is not batch-invariant.
};

/// Returns a backend that stores dense weights and the KV cache in `dtype`, and activations in f32. No result depends
/// on `thread_count`.
std::unique_ptr<Backend> make_cpu_backend(DType dtype, int thread_count, const CpuOptions& options = {});

}  // namespace rankwise
