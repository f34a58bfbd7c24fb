#include "kernels/cuda/common/stream.hpp"

#include <utility>

#include "core/error.hpp"
#include "core/log.hpp"

namespace rankwise::cuda {

DeviceProperties query_device_properties(int gpu) {
  const auto get_attribute = [gpu](cudaDeviceAttr name) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, gpu), "cudaDeviceGetAttribute");
    return value;
  };
  const int generation = get_attribute(cudaDevAttrComputeCapabilityMajor);
  return {.sm_count = get_attribute(cudaDevAttrMultiProcessorCount),
          .shared_per_block = get_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
          .shared_per_pair = get_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor) / 2 -
                             get_attribute(cudaDevAttrReservedSharedMemoryPerBlock),
          .hopper = generation == 9,
          .has_pdl = generation >= 9};
}

void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  require(status != cudaErrorNoKernelImageForDevice,
          "this build has no code for this GPU; build again on this machine, or with -DRANKWISE_GPUS=all");
  fail("CUDA: {}: {}", call, cudaGetErrorString(status));
}

Buffer allocate_device(Index bytes) {
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, std::max<Index>(bytes, 1));
  if (status != cudaSuccess) cudaGetLastError();  // Clears the error for the next launch.
  require(status != cudaErrorMemoryAllocation,
          "too little memory: cannot allocate {} on the GPU; use more GPUs, or free some of its memory",
          format_bytes(bytes));
  check(status, "cudaMalloc");
  return {static_cast<std::byte*>(memory), &cudaFree};
}

std::shared_ptr<CUevent_st> record_event(cudaStream_t stream, unsigned flags) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "cudaEventCreate");
  std::shared_ptr<CUevent_st> owned(event, &cudaEventDestroy);
  check(cudaEventRecord(event, stream), "cudaEventRecord");
  return owned;
}

bool is_device_accessible(const void* pointer) {
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, pointer), "cudaPointerGetAttributes");
  return attributes.type != cudaMemoryTypeUnregistered;
}

CudaStream::CudaStream(int gpu, const DeviceProperties& properties) : properties_(properties) {
  check(cudaSetDevice(gpu), "cudaSetDevice");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreate");
  handle_.reset(stream);
  const Index bytes = Index{sizeof(uint4)} * kSplitKPacketsPerSm * properties_.sm_count;
  split_k_workspace_ = allocate_device(bytes);
  check(cudaMemsetAsync(split_k_workspace_.get(), 0xFF, bytes, stream), "cudaMemset");
}

std::byte* CudaStream::get_scratch(Index bytes) {
  if (scratch_.empty() || bytes > scratch_bytes_) {
    scratch_bytes_ = std::max(bytes, 2 * scratch_bytes_);
    scratch_.push_back(allocate_device(scratch_bytes_));
  }
  return scratch_.back().get();
}

cudaLaunchConfig_t CudaStream::configure_launch(const void* kernel, const Grid& grid) {
  if (configured_.insert(kernel).second) {
    const auto set = [kernel](cudaFuncAttribute name, int value) {
      check(cudaFuncSetAttribute(kernel, name, value), "cudaFuncSetAttribute");
    };
    // Kernels can share a multiprocessor only if they agree on how much of its L1 is shared memory.
    set(cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared);
    if (grid.shared_bytes > 0) set(cudaFuncAttributeMaxDynamicSharedMemorySize, properties_.shared_per_block);
  }
  unsigned attribute_count = 0;
  if (properties_.has_pdl && !std::exchange(next_pdl_disabled_, false)) {
    attributes_[attribute_count++] = {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                      .val = {.programmaticStreamSerializationAllowed = 1}};
  }
  if (grid.cluster_size > 1) {
    attributes_[attribute_count++] = {.id = cudaLaunchAttributeClusterDimension,
                                      .val = {.clusterDim = {static_cast<unsigned>(grid.cluster_size), 1, 1}}};
  }
  return {.gridDim = grid.blocks,
          .blockDim = dim3(grid.thread_count),
          .dynamicSmemBytes = static_cast<std::size_t>(grid.shared_bytes),
          .stream = get_handle(),
          .attrs = attributes_.data(),
          .numAttrs = attribute_count};
}

}  // namespace rankwise::cuda
