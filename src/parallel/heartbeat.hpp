#pragma once

#include <memory>

#include "parallel/watchdog.hpp"

namespace rankwise {

/// Detects unresponsive ranks. The ranks form a ring, in which each sends heartbeats to the next and monitors the
/// previous one, so exactly one rank reports a failure and aborts the job. A dedicated thread sends the heartbeats.
class Heartbeat {
 public:
  /// The constructor and the destructor are collective. Requires MPI_THREAD_MULTIPLE.
  explicit Heartbeat(const World& world);
  Heartbeat(const Heartbeat&) = delete;
  Heartbeat& operator=(const Heartbeat&) = delete;
  ~Heartbeat();

 private:
  class Ring;
  std::unique_ptr<Ring> ring_;
  Watchdog watchdog_;
};

}  // namespace rankwise
