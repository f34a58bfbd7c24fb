#include "perf/measure/cpu_wait_timer.hpp"

#include <algorithm>
#include <filesystem>
#include <fstream>

namespace rankwise {
namespace {

std::map<std::string, double> read_wait_seconds_by_thread() {
  std::map<std::string, double> wait_seconds;
  std::error_code ignored;
  for (const std::filesystem::path& thread : std::filesystem::directory_iterator("/proc/self/task", ignored)) {
    double run_nanoseconds = 0;
    double wait_nanoseconds = 0;
    if (std::ifstream(thread / "schedstat") >> run_nanoseconds >> wait_nanoseconds) {
      wait_seconds[thread.filename()] = wait_nanoseconds / 1e9;
    }
  }
  return wait_seconds;
}

}  // namespace

CpuWaitTimer::CpuWaitTimer() : initial_wait_seconds_(read_wait_seconds_by_thread()) {}

std::optional<double> CpuWaitTimer::get_wait_fraction() const {
  if (initial_wait_seconds_.empty()) return std::nullopt;
  double max_seconds = 0;
  for (const auto& [thread, seconds] : read_wait_seconds_by_thread()) {
    const auto initial = initial_wait_seconds_.find(thread);
    if (initial != initial_wait_seconds_.end()) max_seconds = std::max(max_seconds, seconds - initial->second);
  }
  return std::min(1.0, max_seconds / std::chrono::duration<double>(TimePoint::clock::now() - start_).count());
}

}  // namespace rankwise
