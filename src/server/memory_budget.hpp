#pragma once

#include <atomic>

#include "core/range.hpp"

namespace rankwise::server {

/// Bounds the host memory of all requests together. Thread-safe.
class MemoryBudget {
 public:
  explicit MemoryBudget(Index capacity_bytes) : capacity_bytes_(capacity_bytes) {}

  Index get_reserved_bytes() const { return reserved_bytes_; }

 private:
  friend class MemoryReservation;

  Index capacity_bytes_;
  std::atomic<Index> reserved_bytes_ = 0;
};

/// A part of a budget, which is returned on destruction. The budget must outlive it.
class MemoryReservation {
 public:
  explicit MemoryReservation(MemoryBudget& budget) : budget_(budget) {}
  MemoryReservation(const MemoryReservation&) = delete;
  MemoryReservation& operator=(const MemoryReservation&) = delete;
  ~MemoryReservation() { budget_.reserved_bytes_ -= byte_count_; }

  /// Never waits. Throws an `HttpError`: 400 if `byte_count` exceeds the whole budget, and 503 if it is not free now.
  void resize(Index byte_count);

 private:
  MemoryBudget& budget_;
  Index byte_count_ = 0;
};

}  // namespace rankwise::server
