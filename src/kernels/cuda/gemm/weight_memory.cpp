#include "kernels/cuda/gemm/weight_memory.hpp"

#include <algorithm>

namespace rankwise::cuda {
namespace {

constexpr Index kWeightAlignment = 256;  // What cuBLAS assumes.
constexpr Index kPageBytes = 2 << 20;
constexpr Index kMaxSlabBytes = 256 << 20;
/// A slab is at most this fraction of the earlier weights, which bounds the unused end of the last one.
constexpr Index kSlabDivisor = 64;

}  // namespace

std::shared_ptr<std::byte> WeightMemory::allocate(Index bytes) {
  bytes = round_up(std::max<Index>(bytes, 1), kWeightAlignment);
  std::shared_ptr<std::byte> slab;
  Index offset = 0;
  Index free_bytes = 0;
  for (auto range = free_ranges_.lower_bound(bytes); !slab && range != free_ranges_.end();
       range = free_ranges_.erase(range)) {
    slab = range->second.slab.lock();
    offset = range->second.offset;
    free_bytes = range->first;
  }
  if (!slab) {
    // Weights of one size come in runs, so the slab has room for a whole number of them.
    const Index weight_count = std::max<Index>(1, std::min(allocated_bytes_ / kSlabDivisor, kMaxSlabBytes) / bytes);
    offset = 0;
    free_bytes = round_up(weight_count * bytes, kPageBytes);
    slab = allocate_device(free_bytes);
  }
  allocated_bytes_ += bytes;
  if (free_bytes > bytes) free_ranges_.emplace(free_bytes - bytes, FreeRange{slab, offset + bytes});
  return {slab, slab.get() + offset};
}

std::shared_ptr<std::byte> WeightMemory::acquire_dequantization_buffer(Index bytes) {
  std::shared_ptr<std::byte> buffer = dequantization_buffer_.lock();
  if (!buffer || bytes > dequantization_bytes_) {
    dequantization_buffer_ = buffer = allocate_device(bytes);
    dequantization_bytes_ = bytes;
  }
  return buffer;
}

Buffer WeightMemory::acquire_staging_buffer() {
  const std::scoped_lock lock(staging_mutex_);
  void* memory = nullptr;
  if (idle_staging_buffers_.empty()) {
    check(cudaMallocHost(&memory, kStagingBytes), "cudaMallocHost");
  } else {
    memory = idle_staging_buffers_.back().release();
    idle_staging_buffers_.pop_back();
  }
  return {static_cast<std::byte*>(memory), [this](std::byte* released) {
            const std::scoped_lock release_lock(staging_mutex_);
            idle_staging_buffers_.emplace_back(released, &cudaFreeHost);
          }};
}

}  // namespace rankwise::cuda
