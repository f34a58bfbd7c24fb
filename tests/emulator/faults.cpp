#include "emulator/faults.hpp"

#include <cstdlib>

#include "emulator/block.hpp"

namespace rankwise::emulator {
namespace {

void handle_fault_signal(int signal, siginfo_t* details, void* /*context*/) {
  if (signal == SIGFPE) report_fault("integer division by zero");
  // On x86-64, a misaligned vector access is a general protection fault, which has no address.
  if (signal == SIGBUS || details->si_code == SI_KERNEL) report_fault("misaligned access or invalid pointer");
  report_formatted_fault("out-of-bounds access at {}", details->si_addr);
}

}  // namespace

void report_fault(std::string_view message) {
  fmt::println(stderr, "CUDA emulator: {}", message);
  if (current_thread != &scheduler_thread) fmt::println(stderr, "in thread {}", current_thread->index.x);
  if (current_block != nullptr) fmt::println(stderr, "in {}", current_block->describe());
  std::abort();
}

FaultSignalScope::FaultSignalScope() {
  struct sigaction action{};
  action.sa_sigaction = handle_fault_signal;
  action.sa_flags = SA_SIGINFO;
  for (std::size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &action, &previous_actions_[i]);
}

FaultSignalScope::~FaultSignalScope() {
  for (std::size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &previous_actions_[i], nullptr);
}

}  // namespace rankwise::emulator
