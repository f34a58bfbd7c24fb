#pragma once

#include <cstddef>
#include <span>

namespace rankwise::emulator {

/// Uninitialized memory has this value, which is NaN in every floating-point type.
inline constexpr int kPoison = 0xFF;

/// Names a `GuardedMemory` of another process, which must keep it alive while it is mapped.
struct SharedMemoryHandle {
  int process_id = 0;
  int descriptor = -1;
  std::size_t page_bytes = 0;
  std::size_t offset = 0;

  /// With `drops_writes`, the owner does not see what is written through the result.
  std::byte* map(bool drops_writes) const;
};

/// Poisoned memory between two inaccessible pages. It ends as close to the second page as its alignment allows, and
/// canaries fill the gaps. The caller must hold the device lock.
class GuardedMemory {
 public:
  GuardedMemory(std::size_t bytes, std::size_t alignment);
  GuardedMemory(const GuardedMemory&) = delete;
  GuardedMemory& operator=(const GuardedMemory&) = delete;
  /// Reports a fault if a canary was overwritten.
  ~GuardedMemory();

  std::byte* data() const { return contents_.data(); }
  std::size_t size() const { return contents_.size(); }
  /// Moves the memory into a file that other processes can map. Its address and contents stay.
  SharedMemoryHandle share();

 private:
  std::span<std::byte> pages_;
  std::span<std::byte> contents_;
  int descriptor_ = -1;
};

}  // namespace rankwise::emulator
