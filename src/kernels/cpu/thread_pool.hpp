#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <thread>
#include <vector>

#include "core/range.hpp"

namespace rankwise::cpu {

/// A work-stealing pool of the calling thread and `thread_count - 1` workers, which spin briefly and then sleep. Each
/// thread runs its own range of tasks in order, so that its memory accesses are sequential, and then steals from the
/// end of the next threads' ranges. A call waits for its tasks, never for a worker that wakes late.
class ThreadPool {
 public:
  explicit ThreadPool(int thread_count);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int get_thread_count() const { return static_cast<int>(queues_.size()); }

  /// Calls `body(task, thread)` for each task below `count`. `body` must not throw.
  template <class Body>
  void run(Index count, const Body& body) {
    if (count > 1 && get_thread_count() > 1) return distribute_tasks(count, std::cref(body));
    for (Index task = 0; task < count; ++task) body(task, 0);
  }

  /// Calls `body(row)` for each row, in tasks of at least `kElementsPerTask` elements.
  template <class Body>
  void for_each_row(Index row_count, Index column_count, const Body& body) {
    const Index grain = ceil_div(kElementsPerTask, std::max<Index>(column_count, 1));
    run(ceil_div(row_count, grain), [&](Index task, int /*thread*/) {
      for (Index row = task * grain; row < std::min(row_count, (task + 1) * grain); ++row) body(row);
    });
  }

  /// Sets the address that `thread` reads next. The thread prefetches from there whenever it waits.
  void set_prefetch_address(int thread, const std::byte* prefetch_address) {
    queues_[thread].prefetch_address.store(prefetch_address, std::memory_order_relaxed);
  }

 private:
  static constexpr Index kElementsPerTask = 4096;

  struct alignas(8) TaskRange {
    std::int32_t begin = 0;
    std::int32_t end = 0;
  };
  struct alignas(64) WorkQueue {
    std::atomic<TaskRange> tasks{TaskRange{0, 0}};
    std::atomic<const std::byte*> prefetch_address = nullptr;
    alignas(64) const std::byte* current_prefetch_address = nullptr;  ///< Only the owning thread uses these two.
    Index prefetched_bytes = 0;

    std::optional<Index> pop_task(bool from_front);
    /// Returns the first value that differs from `old`.
    std::uint32_t wait_for_change(const std::atomic<std::uint32_t>& value, std::uint32_t old);
  };

  void distribute_tasks(Index count, std::function<void(Index, int)> body);
  void run_tasks(int thread);
  void run_worker_loop(int thread);
  void stop();

  std::vector<WorkQueue> queues_;
  std::vector<std::thread> workers_;
  alignas(64) std::atomic<std::uint32_t> round_ = 0;
  std::atomic<bool> stopping_ = false;
  std::function<void(Index, int)> body_;  ///< Read only by a thread that has popped a task.
  alignas(64) std::atomic<std::uint32_t> pending_count_ = 0;
};

}  // namespace rankwise::cpu
