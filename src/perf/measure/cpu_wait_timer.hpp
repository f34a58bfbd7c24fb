#pragma once

#include <map>
#include <optional>
#include <string>

#include "perf/measure/event_timer.hpp"

namespace rankwise {

/// Measures how long this process's threads are runnable but not running, which shows directly that other processes
/// are competing for their cores.
class CpuWaitTimer {
 public:
  CpuWaitTimer();

  /// Returns the longest wait of any thread since construction, as a fraction of the elapsed time. Returns nullopt if
  /// the kernel does not report scheduler statistics.
  std::optional<double> get_wait_fraction() const;

 private:
  std::map<std::string, double> initial_wait_seconds_;  ///< By thread id.
  TimePoint start_ = TimePoint::clock::now();
};

}  // namespace rankwise
