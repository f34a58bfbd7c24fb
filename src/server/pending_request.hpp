#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <vector>

#include "generation/output_parser.hpp"
#include "server/http_error.hpp"
#include "server/memory_budget.hpp"

namespace rankwise::server {

/// A request and its unsent output, shared by the engine's thread and the connection's. The engine never waits for the
/// client, so the output is charged to the memory budget until it has been sent.
class PendingRequest {
 public:
  /// Output that is ready to be sent.
  struct Batch {
    std::vector<ChoiceOutput> choices;
    bool is_last = false;
  };

  /// Reserves memory for the prompts and the start of the output, or throws. `max_running_count` bounds the choices
  /// that the engine holds at once.
  PendingRequest(GenerationRequest request, bool is_streamed, MemoryBudget& budget, Index context_length,
                 Index max_running_count);

  const std::shared_ptr<const GenerationRequest>& get_request() const { return request_; }
  bool is_streamed() const { return is_streamed_; }
  const std::stop_source& get_cancellation(Index choice_index) const { return cancellations_[choice_index]; }

  /// These two are for the engine's thread. If the output exceeds the budget, the request fails.
  void add_output(Index choice_index, ChoiceOutput output);
  void set_error(const std::exception_ptr& error);

  /// Waits for the output since the last call, and calls `require_connected` periodically. A request that is not
  /// streamed has one batch. The previous batch must have been destroyed. Throws the request's error.
  Batch wait_for_batch(const std::function<void()>& require_connected);
  /// Stops all choices.
  void cancel();
  /// Returns true once the engine has no more work for it.
  bool is_done() const;

 private:
  using Clock = std::chrono::steady_clock;

  std::optional<Batch> poll_batch();
  void update_reservation();
  void cancel_locked();

  std::shared_ptr<const GenerationRequest> request_;
  bool is_streamed_;
  MemoryReservation reservation_;
  Index input_bytes_ = 0;  ///< Of the prompts, their echoes, and the engine's state.
  Index min_output_bytes_ = 0;
  std::vector<std::stop_source> cancellations_;

  mutable std::mutex mutex_;
  std::condition_variable wakeup_;
  std::vector<ChoiceOutput> choices_;
  std::vector<bool> awaits_logprobs_;  ///< For each prompt.
  Index unfinished_count_;
  Index buffered_bytes_ = 0;  ///< In `choices_`.
  Index batch_bytes_ = 0;     ///< In the batch that is being sent.
  std::exception_ptr error_;
  bool is_cancelled_ = false;
  bool should_wake_ = false;
  Clock::time_point next_wake_time_;
};

}  // namespace rankwise::server
