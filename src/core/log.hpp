#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace rankwise {

/// Each writes one line to standard error in a single call, so that lines from different ranks do not interleave.
void log_info(std::string_view message);
void log_warning(std::string_view message);
void log_error(std::string_view message);

/// Enables `log_startup_stage`, which measures time from `origin`.
void enable_startup_log(std::chrono::steady_clock::time_point origin);
/// Logs a completed stage with the time since `origin` and since the previous stage. Main thread only.
void log_startup_stage(std::string_view message);

/// Formats a byte count with a binary unit, such as "512 B" or "1.5 GiB".
std::string format_bytes(std::int64_t bytes);

}  // namespace rankwise
