// Replaces the CUDA backend in a build without CUDA.

#include "core/error.hpp"
#include "kernels/cuda/cuda_backend.hpp"

namespace rankwise {

std::vector<Gpu> get_visible_gpus() { return {}; }

cuda::DeviceProperties cuda::query_device_properties(int /*gpu*/) { return {}; }

std::unique_ptr<CudaBackend> make_cuda_backend(DType /*dtype*/, const CudaOptions& /*options*/,
                                               const cuda::DeviceProperties& /*properties*/) {
  fail("this build has no CUDA backend; run scripts/build.sh -DRANKWISE_CUDA=ON");
}

}  // namespace rankwise
