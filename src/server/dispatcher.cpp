#include "server/dispatcher.hpp"

#include <algorithm>
#include <chrono>
#include <utility>

#include "generation/engine_request.hpp"

namespace rankwise::server {
namespace {

/// A signal handler cannot notify a waiting thread, so an idle server checks for a drain at this interval.
constexpr std::chrono::milliseconds kDrainPollInterval{100};
/// One batch slot in this many is kept for requests that have no choice running.
constexpr Index kSlotsPerReservedSlot = 16;

/// Returns the number of prompt tokens that choice `index` shares with the previous one, if the two run together.
Index count_shared_tokens(const GenerationRequest& request, Index index) {
  if (index == 0 || !request.shares_prefill()) return 0;
  const std::vector<Token>& tokens = request.get_prompt(index).tokens;
  const auto end = std::ranges::mismatch(tokens, request.get_prompt(index - 1).tokens).in1;
  return std::max<Index>(0, end - tokens.begin() - 1);
}

}  // namespace

Dispatcher::RequestHandle::RequestHandle(Dispatcher& dispatcher, std::shared_ptr<PendingRequest> request,
                                         Index slot_count)
    : dispatcher_(dispatcher), request_(std::move(request)), slot_count_(slot_count) {
  const std::scoped_lock lock(dispatcher.mutex_);
  dispatcher.check_capacity(slot_count_);
  dispatcher.new_requests_.push_back(std::make_shared<Progress>(request_, Clock::now()));
  dispatcher.used_slot_count_ += slot_count_;
  dispatcher.arrival_.notify_one();
}

Dispatcher::RequestHandle::~RequestHandle() {
  request_->cancel();
  dispatcher_.used_slot_count_ -= slot_count_;
}

void Dispatcher::run(Engine& engine) {
  for (bool is_running = true; is_running;) {
    std::unique_lock lock(mutex_);
    if (weight_updates_.empty()) active_requests_.splice(active_requests_.end(), new_requests_);
    lock.unlock();
    submit_choices(engine);
    const bool is_busy = engine.run_step();
    active_requests_.remove_if([](const std::shared_ptr<Progress>& progress) { return progress->request->is_done(); });

    lock.lock();
    metrics_.scheduler = engine.get_stats();
    for (const std::shared_ptr<Progress>& progress : active_requests_) {
      metrics_.scheduler.waiting_count +=
          progress->request->get_request()->get_choice_count() - progress->submitted_count;
    }
    lock.unlock();
    if (is_busy || !active_requests_.empty()) continue;
    engine.run_idle([&] { is_running = wait_for_requests(); });
    apply_weight_update(engine);
  }
}

Seconds Dispatcher::update_weights(const std::filesystem::path& directory) {
  std::unique_lock lock(mutex_);
  check_capacity(0);
  auto future = weight_updates_.emplace_back(directory).result.get_future();
  arrival_.notify_one();
  lock.unlock();
  const std::expected<Seconds, std::string> time = future.get();
  if (!time)
    throw RequestError("the checkpoint was rejected, and the weights are unchanged: " + time.error(), "model_path");
  return *time;
}

void Dispatcher::apply_weight_update(Engine& engine) {
  std::unique_lock lock(mutex_);
  if (weight_updates_.empty()) return;
  WeightUpdate update = std::move(weight_updates_.front());
  weight_updates_.pop_front();
  lock.unlock();
  const Clock::time_point start = Clock::now();
  update.result.set_value(
      engine.update_weights(update.directory).transform([&] { return Seconds(Clock::now() - start); }));
}

/// Submits round-robin. Every request gets one choice at once. It gets more only while unreserved batch slots are free,
/// and while its pending prefills fit one step, or the choice shares most of its prompt with a pending prefill.
void Dispatcher::submit_choices(Engine& engine) {
  const EngineLimits& limits = engine.get_limits();
  Index free_slot_count = limits.max_running_sequences - limits.max_running_sequences / kSlotsPerReservedSlot;
  for (const std::shared_ptr<Progress>& progress : active_requests_) free_slot_count -= progress->active_count;

  for (bool has_submitted = true; std::exchange(has_submitted, false);) {
    for (const std::shared_ptr<Progress>& progress : active_requests_) {
      const GenerationRequest& request = *progress->request->get_request();
      if (progress->submitted_count == request.get_choice_count() || progress->request->is_done()) continue;
      const Index step_token_count = request.needs_prompt_logprobs() ? limits.max_output_count : limits.max_row_count;
      const Index index = progress->submitted_count;
      const bool has_capacity = free_slot_count > 0 && (progress->prefill_token_count < step_token_count ||
                                                        2 * count_shared_tokens(request, index) >=
                                                            std::ssize(request.get_prompt(index).tokens));
      if (progress->active_count > 0 && !has_capacity) continue;
      try {
        submit_next_choice(engine, progress);
      } catch (const std::exception&) {
        progress->request->set_error(std::current_exception());
      }
      --free_slot_count;
      has_submitted = true;
    }
  }
}

void Dispatcher::submit_next_choice(Engine& engine, const std::shared_ptr<Progress>& progress) {
  const std::shared_ptr<const GenerationRequest>& request = progress->request->get_request();
  const Index choice_index = progress->submitted_count++;
  const Index prompt_length = std::ssize(request->get_prompt(choice_index).tokens);
  ++progress->active_count;
  progress->prefill_token_count += prompt_length;

  // The engine may keep the callbacks of a cancelled choice for a while, and they must not retain its memory.
  const std::weak_ptr<Progress> weak_progress = progress;
  ChoiceCallbacks callbacks;
  callbacks.on_output = [this, weak_progress, choice_index, prompt_length,
                         last_token_time = std::optional<Clock::time_point>()](ChoiceOutput output) mutable {
    const std::shared_ptr<Progress> current = weak_progress.lock();
    if (!current) return;
    if (!last_token_time) current->prefill_token_count -= prompt_length;
    if (output.is_finished()) --current->active_count;
    last_token_time = record_output(output, current->arrival_time, last_token_time);
    current->request->add_output(choice_index, std::move(output));
  };
  callbacks.on_error = [weak_progress](std::string_view message) {
    const std::shared_ptr<Progress> current = weak_progress.lock();
    if (!current) return;
    current->request->set_error(std::make_exception_ptr(HttpError(Status::internal_error, std::string(message))));
  };
  engine.submit_request(make_engine_request(processor_, request, choice_index, std::move(callbacks),
                                            progress->request->get_cancellation(choice_index)));
  const std::scoped_lock lock(mutex_);
  metrics_.prompt_token_count += prompt_length;
}

Dispatcher::Clock::time_point Dispatcher::record_output(const ChoiceOutput& output, Clock::time_point arrival_time,
                                                        std::optional<Clock::time_point> last_token_time) {
  const Clock::time_point now = Clock::now();
  const std::scoped_lock lock(mutex_);
  metrics_.generated_token_count += std::ssize(output.tokens);
  if (last_token_time) {
    metrics_.inter_token_latency.record(now - *last_token_time);
  } else {
    metrics_.queue_latency.record(output.stats.first_scheduled_time.value_or(now) - arrival_time);
    metrics_.first_token_latency.record(now - arrival_time);
  }
  if (output.is_finished()) metrics_.end_to_end_latency.record(now - arrival_time);
  return now;
}

bool Dispatcher::wait_for_requests() {
  std::unique_lock lock(mutex_);
  for (; new_requests_.empty() && weight_updates_.empty(); arrival_.wait_for(lock, kDrainPollInterval)) {
    if (is_draining_ && used_slot_count_ == 0) return false;
  }
  return true;
}

void Dispatcher::check_capacity(Index slot_count) const {
  if (is_draining_) throw HttpError(Status::unavailable, "the server is shutting down");
  if (used_slot_count_ + slot_count > capacity_) {
    throw HttpError(
        Status::unavailable,
        fmt::format("the server is at its limit of {} completions; try again, or raise its --max-requests", capacity_));
  }
}

Metrics Dispatcher::get_metrics() const {
  const std::scoped_lock lock(mutex_);
  Metrics metrics = metrics_;
  metrics.used_slot_count = used_slot_count_;
  return metrics;
}

}  // namespace rankwise::server
