#pragma once

#include <fmt/format.h>

#include <array>
#include <csignal>

#include "emulator/instructions.hpp"

namespace rankwise::emulator {

template <class... Arguments>
[[noreturn, gnu::cold, gnu::noinline]] void report_formatted_fault(fmt::format_string<Arguments...> format,
                                                                   Arguments... arguments) {
  report_fault(fmt::vformat(format.get(), fmt::make_format_args(arguments...)));
}

/// Reports a fault unless `condition` holds.
template <class... Arguments>
RANKWISE_INLINE void verify(bool condition, fmt::format_string<Arguments...> format, Arguments... arguments) {
  if (!condition) report_formatted_fault<Arguments...>(format, arguments...);
}

/// While an instance exists, a signal that device code raises is reported as a fault.
class FaultSignalScope {
 public:
  FaultSignalScope();
  FaultSignalScope(const FaultSignalScope&) = delete;
  FaultSignalScope& operator=(const FaultSignalScope&) = delete;
  ~FaultSignalScope();

 private:
  static constexpr std::array kSignals{SIGSEGV, SIGBUS, SIGFPE};
  std::array<struct sigaction, kSignals.size()> previous_actions_{};
};

}  // namespace rankwise::emulator
