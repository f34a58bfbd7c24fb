#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <thread>

namespace rankwise {

class World;

using Seconds = std::chrono::duration<double>;

/// Runs `check` periodically on a dedicated thread until destruction. If `check` throws, the job aborts.
class Watchdog {
 public:
  /// Timeouts count poll intervals instead of reading a clock, so that a job survives being suspended and resumed.
  static constexpr std::chrono::milliseconds kPollInterval{100};

  Watchdog(const World& world, std::function<void()> check);

  /// Aborts the job if the result outlives the world's timeout, with "`task` took more than 60 s; `hint`".
  [[nodiscard]] static Watchdog make_deadline(const World& world, std::string task, std::string hint);

 private:
  std::jthread thread_;
};

}  // namespace rankwise
