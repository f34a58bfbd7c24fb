#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <filesystem>
#include <future>
#include <list>
#include <memory>
#include <mutex>

#include "engine/engine.hpp"
#include "generation/text_processor.hpp"
#include "server/metrics.hpp"
#include "server/pending_request.hpp"

namespace rankwise::server {

/// Passes requests from the connections' threads to the engine's. The engine serves in arrival order, so a request's
/// choices are submitted gradually: one with many choices then delays others no more than one with a single choice.
class Dispatcher {
 public:
  /// While it exists, its request counts against the capacity and delays a drain. Its destruction cancels the request.
  class RequestHandle {
   public:
    /// Throws a 503 `HttpError` if there is no capacity. `slot_count` is the most choices that can run at once.
    RequestHandle(Dispatcher& dispatcher, std::shared_ptr<PendingRequest> request, Index slot_count);
    RequestHandle(const RequestHandle&) = delete;
    RequestHandle& operator=(const RequestHandle&) = delete;
    ~RequestHandle();

   private:
    Dispatcher& dispatcher_;
    std::shared_ptr<PendingRequest> request_;
    Index slot_count_;
  };

  /// Holds up to `capacity` choices, and accepts none once `is_draining` is set, which a signal handler may do.
  Dispatcher(const TextProcessor& processor, Index capacity, const std::atomic<bool>& is_draining)
      : processor_(processor), capacity_(capacity), is_draining_(is_draining) {}

  /// For `Engine::run`. Returns once it has drained.
  void run(Engine& engine);

  /// Waits until the running requests have finished and the engine has loaded the checkpoint in `directory`. New
  /// requests wait meanwhile. Returns the time that loading took, or throws why the checkpoint was rejected.
  Seconds update_weights(const std::filesystem::path& directory);

  /// Throws what a `RequestHandle` with this `slot_count` would throw now.
  void check_capacity(Index slot_count) const;
  Metrics get_metrics() const;

 private:
  using Clock = std::chrono::steady_clock;

  /// A request's progress. Only the engine's thread uses it.
  struct Progress {
    std::shared_ptr<PendingRequest> request;
    Clock::time_point arrival_time;
    Index submitted_count = 0;
    Index active_count = 0;         ///< Choices that are submitted and not finished.
    Index prefill_token_count = 0;  ///< In the prompts of the submitted choices that have no output yet.
  };

  struct WeightUpdate {
    std::filesystem::path directory;
    std::promise<std::expected<Seconds, std::string>> result;
  };

  /// Performs the oldest weight update, if there is one. The engine must be idle.
  void apply_weight_update(Engine& engine);
  void submit_choices(Engine& engine);
  void submit_next_choice(Engine& engine, const std::shared_ptr<Progress>& progress);
  /// Updates the metrics for a choice's next output, and returns the current time.
  Clock::time_point record_output(const ChoiceOutput& output, Clock::time_point arrival_time,
                                  std::optional<Clock::time_point> last_token_time);
  /// Returns false once the server has drained.
  bool wait_for_requests();

  const TextProcessor& processor_;
  Index capacity_;
  const std::atomic<bool>& is_draining_;
  std::list<std::shared_ptr<Progress>> active_requests_;  ///< Only the engine's thread uses it.

  mutable std::mutex mutex_;
  std::condition_variable arrival_;
  std::list<std::shared_ptr<Progress>> new_requests_;
  std::deque<WeightUpdate> weight_updates_;
  std::atomic<Index> used_slot_count_ = 0;  ///< Grows only under the mutex.
  Metrics metrics_;
};

}  // namespace rankwise::server
