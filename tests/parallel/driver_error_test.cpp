// Runs the real GPU enumeration on the emulator's CUDA runtime, with an injected driver error.

#include <cuda_runtime.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "support/ranks.hpp"

namespace {

cudaError_t device_count_status = cudaSuccess;

}  // namespace

// The linker's --wrap option redirects calls of cudaGetDeviceCount to this function.
cudaError_t get_device_count(int* count) asm("__wrap_cudaGetDeviceCount");
cudaError_t get_device_count(int* count) {
  *count = 0;
  return device_count_status;
}

namespace rankwise::testing {
namespace {

using Catch::Matchers::ContainsSubstring;

TEST_CASE("a CUDA driver error fails device selection and is named, unless the CPU was requested") {
  device_count_status = cudaErrorNotSupported;
  for (const Device device : {Device::automatic, Device::cuda}) {
    CHECK_THROWS_WITH(
        start_rank(get_world(), {.device = device}),
        ContainsSubstring("cudaGetDeviceCount: operation not supported") && ContainsSubstring("--device cpu"));
  }
  CHECK(start_rank(get_world(), {.device = Device::cpu}).gpu_uuid.empty());
}

TEST_CASE("a driver without a device, or the stub driver, selects the CPU") {
  for (const cudaError_t status : {cudaErrorNoDevice, cudaErrorStubLibrary}) {
    device_count_status = status;
    CHECK(start_rank(get_world(), {}).gpu_uuid.empty());
  }
}

}  // namespace
}  // namespace rankwise::testing
