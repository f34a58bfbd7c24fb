#include "emulator/warp.hpp"

#include <bit>
#include <chrono>

#include "emulator/block.hpp"
#include "emulator/faults.hpp"

namespace rankwise::emulator {
namespace {

/// Not a multiple of the page size, so that the tops of the stacks map to different cache sets.
constexpr std::size_t kStackBytes = (64 << 10) + 1216;

void complete_collective(Warp& warp) {
  if (warp.collective(warp)) warp.resume_joined_lanes();
}

Thread* exit_thread() {
  Warp& warp = *current_thread->warp;
  warp.live_lanes &= ~current_thread->get_mask();
  warp.ready_lanes &= warp.live_lanes;
  if (warp.live_lanes == 0) {
    warp.block->retire_warp(warp);
  } else if (warp.joined_lanes == warp.live_lanes) {
    complete_collective(warp);
  }
  return warp.select_next_thread();
}

/// A fiber never returns: it runs one CUDA thread each time that its warp is assigned to a block.
void run_fiber(boost::context::detail::transfer_t transfer) {
  static_cast<Thread*>(transfer.data)->context = transfer.fctx;
  for (;;) {
    current_block->get_kernel().body();
    switch_to(exit_thread());
  }
}

void check_mask(LaneMask mask) { verify(mask == ~LaneMask{0}, "only the full lane mask is emulated, got {:#x}", mask); }

bool execute_vote(Warp& warp) {
  warp.results.fill(std::exchange(warp.predicates, 0));
  return true;
}

bool execute_shuffle(Warp& warp) {
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const int source = warp.source_lanes[lane];
    warp.results[lane] = (warp.live_lanes >> source & 1) != 0 ? warp.operands[source] : ~std::uint64_t{0};
  }
  return true;
}

}  // namespace

Warp::Warp() {
  // Warps are pooled, and live until the process exits.
  auto* stack_top = new std::byte[kWarpSize * kStackBytes];
  for (int lane = 0; lane < kWarpSize; ++lane) {
    stack_top += kStackBytes;
    threads[lane] = {boost::context::detail::make_fcontext(stack_top, kStackBytes, run_fiber), this, {}, lane};
  }
}

void Warp::resume_joined_lanes() { ready_lanes |= std::exchange(joined_lanes, 0); }

Thread* Warp::select_next_thread() {
  if (ready_lanes == 0) return &scheduler_thread;
  return &threads[static_cast<unsigned>(first_lane + std::countr_zero(std::rotr(ready_lanes, first_lane))) % kWarpSize];
}

Thread* suspend_thread() {
  Warp& warp = *current_thread->warp;
  warp.ready_lanes &= ~current_thread->get_mask();
  return warp.select_next_thread();
}

Thread* join_collective(Collective collective) {
  Warp& warp = *current_thread->warp;
  verify(warp.joined_lanes == 0 || warp.collective == collective, "lanes {:#x} wait at another collective instruction",
         warp.joined_lanes);
  warp.collective = collective;
  warp.joined_lanes |= current_thread->get_mask();
  warp.ready_lanes &= ~warp.joined_lanes;
  if (warp.joined_lanes == warp.live_lanes) complete_collective(warp);
  return warp.select_next_thread();
}

Thread* join_warp_sync(LaneMask mask) {
  check_mask(mask);
  return join_collective([](Warp& /*warp*/) { return true; });
}

Thread* join_vote(LaneMask mask, bool predicate) {
  check_mask(mask);
  if (predicate) current_thread->warp->predicates |= current_thread->get_mask();
  return join_collective(execute_vote);
}

Thread* join_shuffle(LaneMask mask, std::uint64_t value, int source_lane) {
  check_mask(mask);
  Warp& warp = *current_thread->warp;
  warp.operands[current_thread->lane] = value;
  warp.source_lanes[current_thread->lane] = source_lane;
  return join_collective(execute_shuffle);
}

Thread* suspend_polling(const void* address) {
  static std::uint64_t poll_count = 0;
  if (++poll_count < polls_per_yield) return current_thread;
  poll_count = 0;
  // The first load from an address is not a repeated poll.
  if (const auto value = reinterpret_cast<std::uintptr_t>(address); value > current_thread->max_polled_address) {
    current_thread->max_polled_address = value;
    ++progress_count;
  }
  current_thread->warp->polling_lanes |= current_thread->get_mask();
  return suspend_thread();
}

std::uint64_t read_global_timer() {
  yield_thread();
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

unsigned read_cycle_counter() {
  constexpr unsigned kCyclesPerRead = 500;
  static unsigned cycle_count = 0;
  yield_thread();
  return cycle_count += kCyclesPerRead;
}

}  // namespace rankwise::emulator
