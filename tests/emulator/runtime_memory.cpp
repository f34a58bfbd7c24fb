// The CUDA runtime API for memory.

#include <cstdlib>
#include <cstring>
#include <map>

#include "emulator/device.hpp"

namespace emulator = rankwise::emulator;

namespace rankwise::emulator {
namespace {

struct Allocation {
  std::unique_ptr<GuardedMemory> memory;
  cudaMemoryType type;
};

struct Heap {
  std::map<const void*, Allocation, std::greater<>> allocations;
  std::size_t free_device_bytes = kDeviceMemoryBytes;
};

/// The caller must hold the device lock.
Heap& get_heap() {
  static auto* const heap = new Heap;  // Static objects may free device memory at exit.
  return *heap;
}

cudaError_t allocate_memory(void** pointer, std::size_t bytes, cudaMemoryType type) {
  const auto lock = lock_device();
  Heap& heap = get_heap();
  if (bytes > (type == cudaMemoryTypeDevice ? heap.free_device_bytes : kDeviceMemoryBytes)) {
    return cudaErrorMemoryAllocation;
  }
  if (type == cudaMemoryTypeDevice) heap.free_device_bytes -= bytes;
  auto memory = std::make_unique<GuardedMemory>(bytes, 256);
  *pointer = memory->data();
  heap.allocations.try_emplace(*pointer, std::move(memory), type);
  return cudaSuccess;
}

/// The caller must hold the device lock.
void release_memory(void* pointer, cudaMemoryType type) {
  if (pointer == nullptr) return;
  const auto node = get_heap().allocations.extract(pointer);
  verify(node && node.mapped().type == type, "{} is not a live allocation of the type being freed", pointer);
  if (type == cudaMemoryTypeDevice) get_heap().free_device_bytes += node.mapped().memory->size();
}

cudaError_t synchronize_and_release(void* pointer, cudaMemoryType type) {
  synchronize_device();
  const auto lock = lock_device();
  release_memory(pointer, type);
  return cudaSuccess;
}

/// Reports a fault if the range starts in an allocation and exceeds it.
cudaMemoryType get_memory_type(const void* pointer, std::size_t bytes) {
  const auto lock = lock_device();
  const auto found = get_heap().allocations.lower_bound(pointer);
  if (found == get_heap().allocations.end()) return cudaMemoryTypeUnregistered;
  const auto& [memory, type] = found->second;
  const std::size_t offset = static_cast<const std::byte*>(pointer) - memory->data();
  if (offset >= memory->size()) return cudaMemoryTypeUnregistered;
  verify(offset + bytes <= memory->size(), "out-of-bounds access of {} bytes at offset {} of an allocation of {} bytes",
         bytes, offset, memory->size());
  return type;
}

}  // namespace
}  // namespace rankwise::emulator

cudaError_t cudaMalloc(void** pointer, std::size_t bytes) {
  return emulator::allocate_memory(pointer, bytes, cudaMemoryTypeDevice);
}

cudaError_t cudaMallocAsync(void** pointer, std::size_t bytes, cudaStream_t /*stream*/) {
  return cudaMalloc(pointer, bytes);
}

cudaError_t cudaMallocHost(void** pointer, std::size_t bytes) {
  return emulator::allocate_memory(pointer, bytes, cudaMemoryTypeHost);
}

cudaError_t cudaHostAlloc(void** pointer, std::size_t bytes, unsigned /*flags*/) {
  return cudaMallocHost(pointer, bytes);
}

cudaError_t cudaHostGetDevicePointer(void** device_pointer, void* host_pointer, unsigned /*flags*/) {
  *device_pointer = host_pointer;
  return emulator::get_memory_type(host_pointer, 0) == cudaMemoryTypeHost ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaFree(void* pointer) { return emulator::synchronize_and_release(pointer, cudaMemoryTypeDevice); }

cudaError_t cudaFreeHost(void* pointer) { return emulator::synchronize_and_release(pointer, cudaMemoryTypeHost); }

cudaError_t cudaFreeAsync(void* pointer, cudaStream_t stream) {
  emulator::enqueue_command(stream, [=] { emulator::release_memory(pointer, cudaMemoryTypeDevice); });
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(std::size_t* free_bytes, std::size_t* total_bytes) {
  const auto lock = emulator::lock_device();
  *free_bytes = emulator::get_heap().free_device_bytes;
  *total_bytes = emulator::kDeviceMemoryBytes;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  attributes->type = emulator::get_memory_type(pointer, 0);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int device) {
  *pool = nullptr;
  return cudaSetDevice(device);
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t /*pool*/, cudaMemPoolAttr /*attribute*/, void* /*value*/) {
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* target, int value, std::size_t bytes, cudaStream_t stream) {
  if (bytes > 0 && emulator::get_memory_type(target, bytes) == cudaMemoryTypeUnregistered) return cudaErrorInvalidValue;
  emulator::enqueue_command(stream, [=] { std::memset(target, value, bytes); });
  return cudaSuccess;
}

/// As in CUDA, pageable memory is read or written before the call returns.
cudaError_t cudaMemcpyAsync(void* target, const void* source, std::size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  if (emulator::get_memory_type(source, bytes) == cudaMemoryTypeUnregistered) {
    auto staged = std::make_shared_for_overwrite<std::byte[]>(bytes);
    std::memcpy(staged.get(), source, bytes);
    emulator::enqueue_command(stream, [=] { std::memcpy(target, staged.get(), bytes); });
  } else {
    emulator::enqueue_command(stream, [=] { std::memmove(target, source, bytes); });
  }
  if (emulator::get_memory_type(target, bytes) == cudaMemoryTypeUnregistered) emulator::synchronize_stream(stream);
  return cudaSuccess;
}

cudaError_t cudaMemcpy2DAsync(void* target, std::size_t target_pitch, const void* source, std::size_t source_pitch,
                              std::size_t row_bytes, std::size_t row_count, cudaMemcpyKind kind, cudaStream_t stream) {
  for (std::size_t row = 0; row < row_count; ++row) {
    cudaMemcpyAsync(static_cast<std::byte*>(target) + row * target_pitch,
                    static_cast<const std::byte*>(source) + row * source_pitch, row_bytes, kind, stream);
  }
  return cudaSuccess;
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* pointer) {
  const auto lock = emulator::lock_device();
  const emulator::SharedMemoryHandle shared = emulator::get_heap().allocations.at(pointer).memory->share();
  static_assert(sizeof(shared) <= sizeof(*handle));
  std::memcpy(static_cast<void*>(handle), &shared, sizeof(shared));
  return cudaSuccess;
}

cudaError_t cudaIpcOpenMemHandle(void** pointer, cudaIpcMemHandle_t handle, unsigned /*flags*/) {
  emulator::SharedMemoryHandle shared{};
  std::memcpy(static_cast<void*>(&shared), &handle, sizeof(shared));
  // An IOMMU can make a GPU's writes vanish although the mapping succeeds.
  *pointer = shared.map(std::getenv("RANKWISE_EMULATOR_DROP_PEER_WRITES") != nullptr);
  return cudaSuccess;
}

// The mapping stays until the process exits.
cudaError_t cudaIpcCloseMemHandle(void* /*pointer*/) { return cudaSuccess; }
