// The CUDA runtime API for devices, launches, streams, events and graphs.

#include <chrono>
#include <map>

#include "emulator/device.hpp"
#include "support/emulation.hpp"

using rankwise::emulator::Command;
namespace emulator = rankwise::emulator;

struct CUevent_st {
  using Time = std::optional<std::chrono::steady_clock::time_point>;
  /// Null until the event is recorded, and empty until the stream reaches it.
  std::shared_ptr<Time> completion_time;
};

struct CUgraph_st {
  std::vector<Command> commands;
};

struct CUgraphExec_st : CUgraph_st {};

namespace rankwise::emulator {
namespace {

[[maybe_unused]] const bool kIsRegistered = testing::is_gpu_emulated = true;

constexpr int kDefaultMaxSharedBytes = 48 << 10;

/// The caller must hold the device lock.
int& get_max_shared_bytes(const void* function) {
  static std::map<const void*, int> limits;
  return limits.try_emplace(function, kDefaultMaxSharedBytes).first->second;
}

Kernel parse_launch_config(const cudaLaunchConfig_t& config, const void* function) {
  Kernel kernel{function, {}, config.gridDim, config.blockDim, config.dynamicSmemBytes};
  for (const auto& [id, value] : std::span(config.attrs, config.numAttrs)) {
    if (id == cudaLaunchAttributeClusterDimension) {
      verify(value.clusterDim.y * value.clusterDim.z == 1, "only clusters along x are emulated");
      kernel.cluster_size = value.clusterDim.x;
    } else {
      kernel.is_programmatic_dependent = value.programmaticStreamSerializationAllowed != 0;
    }
  }
  return kernel;
}

cudaError_t validate_launch(const Kernel& kernel) {
  const auto [width, height, depth] = kernel.grid_shape;
  const unsigned thread_count = kernel.block_shape.x * kernel.block_shape.y * kernel.block_shape.z;
  const bool is_valid = std::min({width, height, depth, thread_count, kernel.cluster_size}) > 0 &&
                        std::max(height, depth) <= 65535 && thread_count <= 1024 && kernel.cluster_size <= 8 &&
                        width % kernel.cluster_size == 0;
  if (!is_valid) return cudaErrorInvalidConfiguration;
  const auto lock = lock_device();
  return std::cmp_greater(kernel.shared_bytes, get_max_shared_bytes(kernel.function)) ? cudaErrorInvalidValue
                                                                                      : cudaSuccess;
}

}  // namespace

cudaError_t launch_kernel(const cudaLaunchConfig_t& config, const void* kernel, std::function<void()> body) {
  Kernel launch = parse_launch_config(config, kernel);
  launch.body = std::move(body);
  const cudaError_t status = validate_launch(launch);
  if (status == cudaSuccess) enqueue_command(config.stream, std::make_shared<const Kernel>(std::move(launch)));
  return status;
}

}  // namespace rankwise::emulator

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorNotSupported: return "operation not supported";
    default: return "invalid argument";
  }
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = 13000;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) { return device == 0 ? cudaSuccess : cudaErrorInvalidDevice; }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {.name = "CUDA emulator", .major = 9};
  return cudaSetDevice(device);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  switch (attribute) {
    case cudaDevAttrMultiProcessorCount: *value = emulator::kSmCount; break;
    case cudaDevAttrL2CacheSize: *value = 1 << 20; break;
    case cudaDevAttrComputeCapabilityMajor: *value = 9; break;
    case cudaDevAttrComputeCapabilityMinor: *value = 0; break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = emulator::kSharedBytesPerSm; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = emulator::kMaxSharedBytesPerBlock; break;
    case cudaDevAttrReservedSharedMemoryPerBlock: *value = emulator::Block::kSharedBase; break;
  }
  return cudaSetDevice(device);
}

cudaError_t cudaDeviceGetP2PAttribute(int* /*value*/, cudaDeviceP2PAttr /*attribute*/, int /*source*/, int /*target*/) {
  return cudaErrorInvalidDevice;  // There is no second device.
}

cudaError_t cudaDeviceSynchronize() {
  emulator::synchronize_device();
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  if (value > emulator::kMaxSharedBytesPerBlock) return cudaErrorInvalidValue;
  const auto lock = emulator::lock_device();
  emulator::get_max_shared_bytes(kernel) = value;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* count, const void* /*kernel*/, int thread_count,
                                                          std::size_t shared_bytes) {
  *count = emulator::get_blocks_per_sm(thread_count, shared_bytes);
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveClusters(int* count, const void* kernel, const cudaLaunchConfig_t* config) {
  const auto [width, height, depth] = config->blockDim;
  const auto cluster_size = static_cast<int>(emulator::parse_launch_config(*config, kernel).cluster_size);
  *count =
      emulator::kSmCount * emulator::get_blocks_per_sm(width * height * depth, config->dynamicSmemBytes) / cluster_size;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  *stream = emulator::create_stream();
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  emulator::destroy_stream(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  emulator::synchronize_stream(stream);
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) { return cudaEventCreate(event); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  event->completion_time = std::make_shared<CUevent_st::Time>();
  emulator::enqueue_command(stream, [time = event->completion_time] { *time = std::chrono::steady_clock::now(); });
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  emulator::enqueue_command(
      stream, emulator::PolledCommand{[time = event->completion_time] { return !time || time->has_value(); }});
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  emulator::run_until([&] { return !event->completion_time || event->completion_time->has_value(); });
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const auto lock = emulator::lock_device();
  for (const CUevent_st* event : {start, end}) {
    if (!event->completion_time || !event->completion_time->has_value()) return cudaErrorInvalidValue;
  }
  *milliseconds = std::chrono::duration<float, std::milli>(**end->completion_time - **start->completion_time).count();
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  const auto lock = emulator::lock_device();
  auto& commands = emulator::resolve_stream(stream).captured_commands;
  if (commands) return cudaErrorInvalidValue;
  commands.emplace();
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const auto lock = emulator::lock_device();
  auto commands = std::exchange(emulator::resolve_stream(stream).captured_commands, std::nullopt);
  if (!commands) return cudaErrorInvalidValue;
  *graph = new CUgraph_st{std::move(*commands)};
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long /*flags*/) {
  *executable = new CUgraphExec_st{*graph};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  // Kernels outside the graph do not overlap with those in it.
  emulator::enqueue_command(stream, [] {});
  for (const Command& command : executable->commands) emulator::enqueue_command(stream, command);
  emulator::enqueue_command(stream, [] {});
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}
