#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <memory>
#include <type_traits>
#include <unordered_set>
#include <vector>

#include "kernels/cuda/cuda_backend.hpp"

namespace rankwise::cuda {

void check(cudaError_t status, const char* call);

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>;

/// Returns uninitialized device memory.
Buffer allocate_device(Index bytes);
/// Returns an event that completes after the work of `stream` so far.
std::shared_ptr<CUevent_st> record_event(cudaStream_t stream, unsigned flags);
/// Returns true for device memory and pinned host memory.
bool is_device_accessible(const void* pointer);

struct Grid {
  dim3 blocks;
  int thread_count = 0;
  /// Dynamic. A kernel that uses any must use some in every launch, and no static shared memory.
  int shared_bytes = 0;
  int cluster_size = 1;  ///< Blocks per cluster, along x.
};

/// The stream of all kernels, and the workspaces that they share.
class CudaStream {
 public:
  CudaStream(int gpu, const DeviceProperties& properties);

  const DeviceProperties& get_properties() const { return properties_; }
  /// Changes the SM count for which later grids are sized. It never exceeds the initial count.
  void add_sms(int count) { properties_.sm_count += count; }
  cudaStream_t get_handle() const { return handle_.get(); }
  /// See split_k_workspace.cuh.
  uint4* get_split_k_workspace() const { return get_data<uint4>(split_k_workspace_); }
  /// Returns workspace for one operation. Earlier allocations stay valid, since captured graphs may use them.
  std::byte* get_scratch(Index bytes);

  /// Returns the configuration of the next launch, which is valid until the next call.
  cudaLaunchConfig_t configure_launch(const void* kernel, const Grid& grid);
  /// Makes the next kernel start only after all earlier work, so that it may read those results before its dependency
  /// wait.
  void disable_next_pdl() { next_pdl_disabled_ = true; }
  /// Sets a function that every fence calls after it has waited, and that throws if a kernel has reported an error.
  void set_error_check(std::function<void()> error_check) { error_check_ = std::move(error_check); }
  void check_errors() const {
    if (error_check_) error_check_();
  }

 private:
  std::function<void()> error_check_;
  DeviceProperties properties_;
  Owned<cudaStream_t> handle_{nullptr, &cudaStreamDestroy};
  Buffer split_k_workspace_;
  std::vector<Buffer> scratch_;
  Index scratch_bytes_ = 0;
  std::unordered_set<const void*> configured_;
  std::array<cudaLaunchAttribute, 2> attributes_{};
  bool next_pdl_disabled_ = true;
};

/// With PDL, decode attention takes this much more than half of an SM's shared memory, and the GEMMs before and after
/// it take this much less.
inline constexpr int kDecodeAttentionExtraSharedBytes = 4096;

/// The number of 16-byte packets that each SM's block may store in one launch.
inline constexpr int kSplitKPacketsPerSm = 16384;

}  // namespace rankwise::cuda
