#include "parallel/watchdog.hpp"

#include <condition_variable>
#include <mutex>
#include <utility>

#include "parallel/world.hpp"

namespace rankwise {

Watchdog::Watchdog(const World& world, std::function<void()> check)
    : thread_([&world, check = std::move(check)](const std::stop_token& stop) {
        std::mutex mutex;
        std::unique_lock lock(mutex);
        std::condition_variable_any stopped;
        while (!stopped.wait_for(lock, stop, kPollInterval, [&] { return stop.stop_requested(); })) {
          world.abort_on_error(check);
        }
      }) {}

Watchdog Watchdog::make_deadline(const World& world, std::string task, std::string hint) {
  return {world, [timeout = world.get_timeout(), elapsed = Seconds(0), task = std::move(task),
                  hint = std::move(hint)]() mutable {
            elapsed += kPollInterval;
            require(timeout == Seconds(0) || elapsed <= timeout, "{} took more than {} s; {}, or raise --timeout", task,
                    timeout.count(), hint);
          }};
}

}  // namespace rankwise
