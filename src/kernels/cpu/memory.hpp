#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>

#include "kernels/backend.hpp"

namespace rankwise::cpu {

inline constexpr Index kCacheLine = 64;

/// Returns zeroed memory, which is committed on first access.
Buffer map_pages(Index bytes);
/// Like `map_pages`, but requests transparent huge pages.
Buffer map_huge_pages(Index bytes);

/// Returns MemAvailable, bounded by the free memory of each cgroup of this process. `root` contains proc/ and sys/.
Index get_available_memory(const std::filesystem::path& root = "/");

/// Returns the L3 cache size of CPU 0, or zero if it is unknown.
Index get_last_level_cache_bytes();

/// A bump allocator, so that small allocations share huge pages. A mapping is freed with its last allocation.
class Arena {
 public:
  /// Returns zeroed memory that is followed by one readable cache line.
  std::shared_ptr<std::byte> allocate(Index bytes);

 private:
  std::weak_ptr<std::byte> mapping_;
  Range unused_;
};

/// A scratch buffer that only grows. Growth discards its contents.
class Scratch {
 public:
  /// Rows are padded to a multiple of 16 elements.
  Matrix get_matrix(Index row_count, Index column_count, DType type = DType::f32) {
    Matrix view{nullptr, type, row_count, column_count,
                round_up(column_count, kCacheLine / get_element_size(DType::f32))};
    if (view.get_byte_count() > capacity_) {
      memory_ = map_pages(2 * view.get_byte_count());
      capacity_ = 2 * view.get_byte_count();
    }
    view.data = memory_.get();
    return view;
  }

 private:
  Buffer memory_;
  Index capacity_ = 0;
};

}  // namespace rankwise::cpu
