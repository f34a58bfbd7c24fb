#pragma once

#include <chrono>
#include <memory>

#include "kernels/backend.hpp"

namespace rankwise {

using TimePoint = std::chrono::steady_clock::time_point;

/// Records when a device reaches points in its work queue.
class EventTimer {
 public:
  EventTimer() = default;
  EventTimer(const EventTimer&) = delete;
  EventTimer& operator=(const EventTimer&) = delete;
  virtual ~EventTimer() = default;

  /// Records an event after all work enqueued so far.
  virtual void record_event() = 0;
  /// Waits for the oldest unread event and returns its time.
  virtual TimePoint pop_event_time() = 0;
};

/// `backend` must be a `CudaBackend`. Events remain readable after it is destroyed.
std::unique_ptr<EventTimer> make_cuda_event_timer(Backend& backend);

}  // namespace rankwise
