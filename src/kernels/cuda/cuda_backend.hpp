#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/backend.hpp"

namespace rankwise {

namespace cuda {

class CudaStream;

/// The properties of a GPU that select kernels and size their grids.
struct DeviceProperties {
  int sm_count = 0;
  int shared_per_block = 0;  ///< The maximum shared memory of one block, in bytes.
  int shared_per_pair = 0;   ///< The same when two blocks share an SM.
  bool hopper = false;       ///< Use TMA and WGMMA.
  bool has_pdl = false;      ///< Programmatic dependent launch: a kernel may start while the previous one runs.
};

DeviceProperties query_device_properties(int gpu);

}  // namespace cuda

struct Gpu {
  int index = 0;  ///< Among the devices that this process can see.
  std::string uuid;
  std::string name;
  int capability = 0;  ///< 90 for compute capability 9.0.
};

/// Returns no GPUs without a driver, when all are hidden, and in a build without CUDA. Throws on any other CUDA error.
std::vector<Gpu> get_visible_gpus();

struct CudaOptions {
  int gpu = 0;
  bool exact = false;  ///< See `Backend::is_exact`.
};

/// Dense weights, the KV cache and activations all have `dtype`.
class CudaBackend : public Backend {
 public:
  CudaBackend(DType dtype, bool exact) : Backend(dtype, dtype, exact) {}

  /// Returns the stream that orders this backend's work.
  virtual cuda::CudaStream& get_stream() = 0;
  /// Returns true if some other visible GPU is not joined to this one by NVLink.
  virtual bool has_pcie_peer() const = 0;
  /// Makes this backend's GPU the current device of the calling thread.
  virtual void make_current() const = 0;
};

/// The GPU must have at least the resources and features in `properties`.
std::unique_ptr<CudaBackend> make_cuda_backend(DType dtype, const CudaOptions& options,
                                               const cuda::DeviceProperties& properties);

inline std::unique_ptr<CudaBackend> make_cuda_backend(DType dtype, const CudaOptions& options = {}) {
  return make_cuda_backend(dtype, options, cuda::query_device_properties(options.gpu));
}

}  // namespace rankwise
