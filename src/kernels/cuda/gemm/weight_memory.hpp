#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "kernels/cuda/common/stream.hpp"

namespace rankwise::cuda {

/// The memory that the weights of one backend share.
class WeightMemory {
 public:
  static constexpr Index kStagingBytes = 2 << 20;

  /// Returns uninitialized device memory within a slab, which is freed with its last weight. cudaMalloc rounds sizes
  /// to 2 MiB, and a mixture of experts has tens of thousands of weights of about that size.
  std::shared_ptr<std::byte> allocate(Index bytes);
  /// Returns device memory that quantized weights take turns to be dequantized into. It is the previous buffer if that
  /// has at least `bytes`.
  std::shared_ptr<std::byte> acquire_dequantization_buffer(Index bytes);
  /// Returns `kStagingBytes` of pinned memory, which is reused after its release. Threads may call this concurrently.
  Buffer acquire_staging_buffer();

 private:
  struct FreeRange {
    std::weak_ptr<std::byte> slab;
    Index offset = 0;
  };

  std::multimap<Index, FreeRange> free_ranges_;  ///< The unused end of each slab, by its size.
  Index allocated_bytes_ = 0;
  std::weak_ptr<std::byte> dequantization_buffer_;
  Index dequantization_bytes_ = 0;
  std::mutex staging_mutex_;
  std::vector<Buffer> idle_staging_buffers_;
};

}  // namespace rankwise::cuda
