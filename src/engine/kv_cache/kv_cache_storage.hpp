#pragma once

#include <span>
#include <vector>

#include "engine/step.hpp"
#include "kernels/backend.hpp"
#include "layers/kv_cache_layout.hpp"

namespace rankwise {

/// The device memory of one rank's KV cache.
class KvCacheStorage {
 public:
  KvCacheStorage(Backend& backend, KvCacheLayout layout, Index page_count);

  std::span<std::byte> get_memory() const {
    return {memory_.get(), static_cast<std::size_t>(page_count_ * layout_.page_bytes)};
  }
  /// Returns each layer's view of the cache, for the step whose device arrays are `arrays`.
  std::vector<KvCacheView> make_views(const StepArrays& arrays) const;
  /// Enqueues the zeroing of `pages`, which is an array in device memory.
  void zero_pages(std::span<const std::int32_t> pages) const;
  /// The same, for `copies`.
  void copy_pages(std::span<const PageCopy> copies) const;

 private:
  Backend& backend_;
  KvCacheLayout layout_;
  Index page_count_;
  Buffer memory_;
  Buffer regions_;  ///< A `CacheRegion` for each of `layout_.regions`.
  Buffer state_tiles_;
};

}  // namespace rankwise
