#include "kernels/cpu/memory.hpp"

#include <sys/mman.h>

#include <array>
#include <cerrno>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <system_error>

#include "core/error.hpp"
#include "core/log.hpp"

namespace rankwise::cpu {
namespace {

namespace fs = std::filesystem;

constexpr Index kHugePageBytes = Index{2} << 20;
constexpr Index kArenaBytes = Index{256} << 20;

/// Returns the number that follows `key` at the start of a line. With an empty `key`, returns the first number.
std::optional<Index> read_number(const fs::path& path, std::string_view key = "") {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    Index number = 0;
    if (line.starts_with(key) && std::istringstream(line.substr(key.size())) >> number) return number;
  }
  return std::nullopt;
}

/// The file names of one cgroup version. The page cache counts as usage, but is reclaimable.
struct CgroupLayout {
  std::string_view controller, mount, limit, usage, active_files, inactive_files;
};
constexpr std::array kCgroupLayouts = {
    CgroupLayout{"::/", "sys/fs/cgroup", "memory.max", "memory.current", "active_file ", "inactive_file "},
    CgroupLayout{":memory:/", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
                 "total_active_file ", "total_inactive_file "}};

std::optional<Index> get_cgroup_free_memory(const fs::path& group, const CgroupLayout& layout) {
  const std::optional<Index> limit = read_number(group / layout.limit);
  if (!limit) return std::nullopt;
  const Index cached = read_number(group / "memory.stat", layout.active_files).value_or(0) +
                       read_number(group / "memory.stat", layout.inactive_files).value_or(0);
  return *limit - std::clamp<Index>(read_number(group / layout.usage).value_or(0) - cached, 0, *limit);
}

}  // namespace

Buffer map_pages(Index bytes) {
  const Index length = std::max<Index>(bytes, 1);
  void* pages = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) {
    const std::string reason = std::generic_category().message(errno);
    fail(
        "cannot allocate {} of host memory ({}); lower --kv-memory or --max-context, or spread the model over more "
        "hosts",
        format_bytes(bytes), reason);
  }
  return {static_cast<std::byte*>(pages), [length](std::byte* start) { munmap(start, length); }};
}

Buffer map_huge_pages(Index bytes) {
  Buffer pages = map_pages(bytes);
  madvise(pages.get(), bytes, MADV_HUGEPAGE);  // A failure affects only speed.
  return pages;
}

Index get_available_memory(const fs::path& root) {
  const std::optional<Index> kibibytes = read_number(root / "proc/meminfo", "MemAvailable:");
  if (!kibibytes) fail("cannot read MemAvailable from /proc/meminfo; mount /proc");
  Index available = *kibibytes * 1024;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    for (const CgroupLayout& layout : kCgroupLayouts) {
      const std::size_t offset = line.find(layout.controller);
      if (offset == std::string::npos) continue;
      for (fs::path group = line.substr(offset + layout.controller.size());; group = group.parent_path()) {
        available =
            std::min(available, get_cgroup_free_memory(root / layout.mount / group, layout).value_or(available));
        if (!group.has_relative_path()) break;
      }
    }
  }
  return available;
}

Index get_last_level_cache_bytes() {
  return read_number("/sys/devices/system/cpu/cpu0/cache/index3/size").value_or(0) * 1024;
}

std::shared_ptr<std::byte> Arena::allocate(Index bytes) {
  const Index required_bytes = round_up(bytes, kCacheLine) + kCacheLine;
  std::shared_ptr<std::byte> mapping = mapping_.lock();
  if (!mapping || required_bytes > unused_.size()) {
    unused_ = {0, std::max(kArenaBytes, round_up(required_bytes, kHugePageBytes))};
    mapping_ = mapping = map_huge_pages(unused_.end);
  }
  std::byte* start = mapping.get() + unused_.begin;
  unused_.begin += required_bytes;
  return {mapping, start};
}

}  // namespace rankwise::cpu
