#include "kernels/cpu/thread_pool.hpp"

#include <hwy/cache_control.h>

#include <chrono>
#include <system_error>
#include <utility>

#include "core/error.hpp"
#include "kernels/cpu/memory.hpp"

namespace rankwise::cpu {
namespace {

/// Exceeds the gaps between the operations of a step, so that workers sleep only when the rank is idle.
constexpr std::chrono::microseconds kSpinTime{200};
/// A thread steals from this many queues, which bounds the cache lines that it reads at the end of a call.
constexpr int kMaxStealDistance = 4;
/// The bytes that a waiting thread prefetches in total, which must fit in L2, and between checks of its flag.
constexpr Index kMaxPrefetchBytes = 128 << 10;
constexpr Index kPrefetchChunkBytes = 1 << 10;

}  // namespace

ThreadPool::ThreadPool(int thread_count) : queues_(thread_count) {
  try {
    for (int thread = 1; thread < thread_count; ++thread) {
      workers_.emplace_back([this, thread] { run_worker_loop(thread); });
    }
  } catch (const std::system_error& error) {
    stop();
    fail("cannot start {} threads ({}); lower --threads", thread_count, error.what());
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  ++round_;
  round_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

std::optional<Index> ThreadPool::WorkQueue::pop_task(bool from_front) {
  for (TaskRange current = tasks; current.begin < current.end;) {
    TaskRange remaining = current;
    const Index task = from_front ? remaining.begin++ : --remaining.end;
    if (tasks.compare_exchange_weak(current, remaining)) return task;
  }
  return std::nullopt;
}

std::uint32_t ThreadPool::WorkQueue::wait_for_change(const std::atomic<std::uint32_t>& value, std::uint32_t old) {
  const std::byte* const next = prefetch_address.load(std::memory_order_relaxed);
  if (std::exchange(current_prefetch_address, next) != next) prefetched_bytes = 0;
  for (; value == old && next != nullptr && prefetched_bytes < kMaxPrefetchBytes;
       prefetched_bytes += kPrefetchChunkBytes) {
    for (Index line = 0; line < kPrefetchChunkBytes; line += kCacheLine) {
      __builtin_prefetch(next + prefetched_bytes + line, 0, 2);
    }
  }
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (value == old && std::chrono::steady_clock::now() < deadline) hwy::Pause();
  value.wait(old);
  return value;
}

void ThreadPool::distribute_tasks(Index count, std::function<void(Index, int)> body) {
  body_ = std::move(body);
  pending_count_.store(count, std::memory_order_relaxed);
  for (int thread = 0; thread < get_thread_count(); ++thread) {
    const Range range = partition_evenly(count, thread, get_thread_count());
    const TaskRange tasks{static_cast<std::int32_t>(range.begin), static_cast<std::int32_t>(range.end)};
    queues_[thread].tasks.store(tasks, std::memory_order_release);
  }
  ++round_;
  round_.notify_all();
  run_tasks(0);
  for (std::uint32_t remaining_count = pending_count_; remaining_count != 0;) {
    remaining_count = queues_[0].wait_for_change(pending_count_, remaining_count);
  }
}

void ThreadPool::run_tasks(int thread) {
  std::uint32_t completed_count = 0;
  for (int distance = 0; distance < std::min(get_thread_count(), 1 + kMaxStealDistance); ++distance) {
    WorkQueue& queue = queues_[(thread + distance) % get_thread_count()];
    for (; const std::optional<Index> task = queue.pop_task(distance == 0); ++completed_count) body_(*task, thread);
  }
  if (completed_count > 0 && pending_count_.fetch_sub(completed_count) == completed_count) pending_count_.notify_one();
}

void ThreadPool::run_worker_loop(int thread) {
  WorkQueue& queue = queues_[thread];
  for (auto round = queue.wait_for_change(round_, 0); !stopping_; round = queue.wait_for_change(round_, round)) {
    run_tasks(thread);
  }
}

}  // namespace rankwise::cpu
