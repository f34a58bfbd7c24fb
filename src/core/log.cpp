#include "core/log.hpp"

#include <fmt/format.h>

#include <array>
#include <optional>
#include <utility>

#include "core/terminal.hpp"

namespace rankwise {
namespace {

struct StartupTimeline {
  std::chrono::steady_clock::time_point origin;
  double previous_stage_seconds = 0;
};
std::optional<StartupTimeline> startup_timeline;

}  // namespace

void log_info(std::string_view message) { fmt::print(stderr, "{}\n", escape_control_characters(message)); }
void log_warning(std::string_view message) { log_info(fmt::format("rankwise: warning: {}", message)); }
void log_error(std::string_view message) { log_info(fmt::format("rankwise: error: {}", message)); }

void enable_startup_log(std::chrono::steady_clock::time_point origin) { startup_timeline = StartupTimeline{origin}; }

void log_startup_stage(std::string_view message) {
  if (!startup_timeline) return;
  const double now = std::chrono::duration<double>(std::chrono::steady_clock::now() - startup_timeline->origin).count();
  log_info(fmt::format("rankwise: {:7.3f} s  +{:.3f}  {}", now,
                       now - std::exchange(startup_timeline->previous_stage_seconds, now), message));
}

std::string format_bytes(std::int64_t bytes) {
  constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB"};
  auto amount = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; amount >= 1024 && unit + 1 < kUnits.size(); ++unit) amount /= 1024;
  return fmt::format("{:.{}f} {}", amount, unit == 0 ? 0 : 1, kUnits.at(unit));
}

}  // namespace rankwise
