#pragma once

// The backends that a test runs on.

#include <fmt/format.h>

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <functional>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "kernels/cpu/cpu_backend.hpp"
#include "kernels/cuda/cuda_backend.hpp"
#include "support/emulation.hpp"

namespace rankwise::testing {

struct BackendUnderTest {
  std::string name;
  std::function<std::unique_ptr<Backend>()> make;
};

inline std::vector<BackendUnderTest> get_cpu_backends(bool exact = false) {
  std::vector<BackendUnderTest> backends;
  const auto add = [&](DType dtype, int thread_count, InstructionSet limit, std::string_view suffix) {
    backends.push_back({fmt::format("cpu-{}-{}{}", get_dtype_name(dtype), thread_count, suffix),
                        [=] { return make_cpu_backend(dtype, thread_count, {limit, exact}); }});
  };
  for (const DType dtype : kDTypes) {
    add(dtype, 1, InstructionSet::best, "");
    add(dtype, 3, InstructionSet::best, "");
    add(dtype, 2, InstructionSet::avx2, "-avx2");
  }
  add(DType::bf16, 2, InstructionSet::avx512, "-avx512");
  add(DType::bf16, 2, InstructionSet::baseline, "-baseline");
  return backends;
}

/// Returns the properties of GPU 0 with at most `max_sm_count` SMs. Without `hopper`, they select the sm_80 kernels.
inline cuda::DeviceProperties get_limited_gpu_properties(bool hopper,
                                                         int max_sm_count = std::numeric_limits<int>::max()) {
  cuda::DeviceProperties properties = cuda::query_device_properties(0);
  properties.sm_count = std::min(properties.sm_count, max_sm_count);
  properties.hopper &= hopper;
  properties.has_pdl &= hopper;
  return properties;
}

/// Skips the running test if there is no GPU.
inline std::vector<BackendUnderTest> get_cuda_backends(bool exact_only = false) {
  if (get_visible_gpus().empty()) SKIP("no GPU is visible to this build");
  std::vector<BackendUnderTest> backends;
  for (const bool exact : {false, true}) {
    if (exact_only && !exact) continue;
    for (const DType dtype : kDTypes) {
      for (const bool hopper : {true, false}) {
        // The emulator runs half of the combinations, in which every pair of settings still occurs.
        if (is_gpu_emulated && hopper != ((dtype == DType::f16) == exact)) continue;
        backends.push_back(
            {fmt::format("cuda-{}{}{}", get_dtype_name(dtype), hopper ? "" : "-sm80", exact ? "-exact" : ""),
             [=] { return make_cuda_backend(dtype, {.exact = exact}, get_limited_gpu_properties(hopper)); }});
      }
    }
  }
  return backends;
}

/// Runs `test` in a section for each backend, which `--section NAME` selects.
inline void run_on_backends(const std::vector<BackendUnderTest>& backends, void (*test)(Backend&)) {
  for (const BackendUnderTest& backend : backends) {
    DYNAMIC_SECTION(backend.name) { test(*backend.make()); }
  }
}

}  // namespace rankwise::testing

/// Defines a [cpu] and a [cuda] test case from one body, which sees a `Backend& backend`.
#define BACKEND_TEST(name, tags) BACKEND_TEST_NAMED(INTERNAL_CATCH_UNIQUE_NAME(backend_test), name, tags, false)
/// Like BACKEND_TEST, for exact backends only.
#define EXACT_TEST(name, tags) BACKEND_TEST_NAMED(INTERNAL_CATCH_UNIQUE_NAME(backend_test), name, tags, true)
#define BACKEND_TEST_NAMED(body, name, tags, exact_only)                                            \
  static void body(::rankwise::Backend& backend);                                                   \
  TEST_CASE(name " (cpu)", tags "[cpu]") {                                                          \
    ::rankwise::testing::run_on_backends(::rankwise::testing::get_cpu_backends(exact_only), body);  \
  }                                                                                                 \
  TEST_CASE(name " (cuda)", tags "[cuda]") {                                                        \
    ::rankwise::testing::run_on_backends(::rankwise::testing::get_cuda_backends(exact_only), body); \
  }                                                                                                 \
  static void body(::rankwise::Backend& backend)
