#include "emulator/guarded_memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "core/range.hpp"
#include "emulator/faults.hpp"

namespace rankwise::emulator {
namespace {

/// A multiple of every common page size.
constexpr std::size_t kGuardBytes = 64 << 10;
constexpr std::size_t kMaxCachedBytes = 512 << 20;
/// As the high byte of a float, this is also NaN or huge. It differs from `kPoison` so that copies of that are
/// detected.
constexpr std::byte kCanary{0x7F};

/// Freed mappings by size. Reuse avoids system calls and page faults, which would dominate small launches.
struct MappingCache {
  std::multimap<std::size_t, std::byte*> mappings;
  std::size_t total_bytes = 0;
};

MappingCache& get_mapping_cache() {
  static auto* const cache = new MappingCache;  // Static objects may free device memory at exit.
  return *cache;
}

std::span<std::byte> acquire_pages(std::size_t min_bytes) {
  static const Index kPageBytes = sysconf(_SC_PAGESIZE);
  const std::size_t bytes = round_up(static_cast<Index>(min_bytes), kPageBytes);
  MappingCache& cache = get_mapping_cache();
  if (const auto cached = cache.mappings.extract(bytes)) {
    cache.total_bytes -= bytes;
    return {cached.mapped(), bytes};
  }
  void* const mapping = mmap(nullptr, bytes + 2 * kGuardBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  verify(mapping != MAP_FAILED, "mmap of {} bytes failed", bytes);
  std::byte* const pages = static_cast<std::byte*>(mapping) + kGuardBytes;
  verify(mprotect(pages, bytes, PROT_READ | PROT_WRITE) == 0, "mprotect of {} bytes failed", bytes);
  madvise(pages, bytes, MADV_HUGEPAGE);
  return {pages, bytes};
}

void release_pages(std::span<std::byte> pages) {
  MappingCache& cache = get_mapping_cache();
  cache.mappings.emplace(pages.size(), pages.data());
  cache.total_bytes += pages.size();
  if (cache.total_bytes <= kMaxCachedBytes) return;
  for (const auto& [bytes, data] : cache.mappings) munmap(data - kGuardBytes, bytes + 2 * kGuardBytes);
  cache = {};
}

bool is_canary(const std::byte* begin, const std::byte* end) {
  return begin == end || (*begin == kCanary && std::memcmp(begin, begin + 1, end - begin - 1) == 0);
}

}  // namespace

GuardedMemory::GuardedMemory(std::size_t bytes, std::size_t alignment)
    : pages_(acquire_pages(bytes)), contents_(pages_.subspan((pages_.size() - bytes) / alignment * alignment, bytes)) {
  std::fill(pages_.data(), data(), kCanary);
  std::memset(data(), kPoison, bytes);
  std::fill(data() + bytes, pages_.data() + pages_.size(), kCanary);
}

GuardedMemory::~GuardedMemory() {
  verify(is_canary(pages_.data(), data()), "out-of-bounds write before an allocation of {} bytes", size());
  verify(is_canary(data() + size(), pages_.data() + pages_.size()),
         "out-of-bounds write after an allocation of {} bytes", size());
  if (descriptor_ < 0) {
    release_pages(pages_);
  } else {
    munmap(pages_.data() - kGuardBytes, pages_.size() + 2 * kGuardBytes);
    close(descriptor_);
  }
}

SharedMemoryHandle GuardedMemory::share() {
  descriptor_ = memfd_create("emulated-gpu", MFD_CLOEXEC);
  verify(write(descriptor_, pages_.data(), pages_.size()) == std::ssize(pages_) &&
             mmap(pages_.data(), pages_.size(), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, descriptor_, 0) !=
                 MAP_FAILED,
         "sharing {} bytes failed", size());
  return {getpid(), descriptor_, pages_.size(), static_cast<std::size_t>(data() - pages_.data())};
}

std::byte* SharedMemoryHandle::map(bool drops_writes) const {
  const int file = open(fmt::format("/proc/{}/fd/{}", process_id, descriptor).c_str(), O_RDWR | O_CLOEXEC);
  void* const pages =
      mmap(nullptr, page_bytes, PROT_READ | PROT_WRITE, drops_writes ? MAP_PRIVATE : MAP_SHARED, file, 0);
  verify(pages != MAP_FAILED, "mapping the memory of process {} failed", process_id);
  close(file);
  return static_cast<std::byte*>(pages) + offset;
}

}  // namespace rankwise::emulator
