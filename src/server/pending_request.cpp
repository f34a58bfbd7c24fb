#include "server/pending_request.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

namespace rankwise::server {
namespace {

/// A closed socket cannot notify a waiting thread, so the connection checks for it at this interval.
constexpr std::chrono::milliseconds kDisconnectPollInterval{100};
/// A connection's thread takes a core from the engine whenever it wakes, so fast tokens are batched.
constexpr std::chrono::milliseconds kMinWakeInterval{40};

/// Output up to this length is reserved on admission. Most replies end long before `max_tokens`, so longer output is
/// reserved as it is generated.
constexpr Index kPreallocatedTokenCount = 1024;
/// Containers grow by doubling.
constexpr Index kGrowthFactor = 2;
constexpr Index kAllocationOverheadBytes = 16;
constexpr Index kTypicalTokenTextBytes = 8;
constexpr Index kChoiceOverheadBytes = 1024;
/// The parser, the serializer's buffer and the connection's thread.
constexpr Index kRequestOverheadBytes = 64 << 10;
constexpr Index kTokenBytes = sizeof(Token);

/// The size of a JSON tree for each byte of its text.
constexpr Index kJsonTreeBytesPerByte = 16;

Index get_output_bytes(const GenerationRequest& request, Index token_count, Index text_bytes) {
  Index bytes_per_token = kGrowthFactor * kTokenBytes;
  if (request.top_logprob_count || request.prompt_top_logprob_count) {
    bytes_per_token += kGrowthFactor * Index{sizeof(TokenLogprobs)} + kAllocationOverheadBytes +
                       request.get_max_top_logprob_count() * Index{sizeof(Logprobs::TopLogprob)};
  }
  return token_count * bytes_per_token + kGrowthFactor * text_bytes;
}

Index get_text_bytes(const ChoiceOutput& output) {
  std::size_t byte_count = output.text.size() + output.reasoning.size();
  for (const ToolCall& call : output.tool_calls) {
    byte_count += call.arguments.size() + (call.id.empty() ? 0 : sizeof(call));
  }
  return static_cast<Index>(byte_count);
}

}  // namespace

PendingRequest::PendingRequest(GenerationRequest request, bool is_streamed, MemoryBudget& budget, Index context_length,
                               Index max_running_count)
    : request_(std::make_shared<const GenerationRequest>(std::move(request))),
      is_streamed_(is_streamed),
      reservation_(budget),
      unfinished_count_(request_->get_choice_count()) {
  Index max_prompt_length = 0;
  for (const Prompt& prompt : request_->prompts) {
    const Index length = std::ssize(prompt.tokens);
    max_prompt_length = std::max(max_prompt_length, length);
    input_bytes_ += length * kTokenBytes;
    if (request_->returns_prompt()) {
      input_bytes_ +=
          get_output_bytes(*request_, length, prompt.text ? std::ssize(*prompt.text) : length * kTypicalTokenTextBytes);
    }
    const Index token_count = std::min({request_->max_tokens, context_length - length + 1, kPreallocatedTokenCount});
    min_output_bytes_ +=
        request_->sample_count * get_output_bytes(*request_, token_count, token_count * kTypicalTokenTextBytes);
  }
  input_bytes_ += kRequestOverheadBytes + unfinished_count_ * kChoiceOverheadBytes +
                  std::min(unfinished_count_, max_running_count) * max_prompt_length * kGrowthFactor * kTokenBytes;
  if (!request_->tools.is_null()) input_bytes_ += std::ssize(serialize_json(request_->tools)) * kJsonTreeBytesPerByte;
  if (const auto& format = request_->output_format) {
    input_bytes_ += std::ssize(serialize_json(format->definition)) * kJsonTreeBytesPerByte;
  }
  update_reservation();

  cancellations_.resize(unfinished_count_);
  choices_.resize(unfinished_count_);
  awaits_logprobs_.assign(request_->prompts.size(), request_->needs_prompt_logprobs());
}

void PendingRequest::add_output(Index choice_index, ChoiceOutput output) try {
  std::unique_lock lock(mutex_);
  buffered_bytes_ += get_output_bytes(*request_, std::ssize(output.tokens), get_text_bytes(output));
  update_reservation();
  const bool is_finished = output.is_finished();
  if (choice_index % request_->sample_count == 0) awaits_logprobs_[choice_index / request_->sample_count] = false;
  choices_[choice_index].append(std::move(output));
  if (is_finished) --unfinished_count_;
  const bool sends_now = is_streamed_ && (is_finished || Clock::now() >= next_wake_time_);
  if (!sends_now && unfinished_count_ > 0) return;
  next_wake_time_ = Clock::now() + kMinWakeInterval;
  should_wake_ = true;
  lock.unlock();
  wakeup_.notify_one();
} catch (const std::exception&) {
  set_error(std::current_exception());
}

void PendingRequest::set_error(const std::exception_ptr& error) {
  const std::scoped_lock lock(mutex_);
  if (!error_) error_ = error;
  cancel_locked();
  should_wake_ = true;
  wakeup_.notify_one();
}

PendingRequest::Batch PendingRequest::wait_for_batch(const std::function<void()>& require_connected) {
  while (true) {
    std::optional<Batch> batch = poll_batch();
    if (!batch || !batch->is_last) require_connected();
    if (batch) return std::move(*batch);
  }
}

std::optional<PendingRequest::Batch> PendingRequest::poll_batch() {
  std::unique_lock lock(mutex_);
  batch_bytes_ = 0;
  wakeup_.wait_for(lock, kDisconnectPollInterval, [&] { return should_wake_; });
  should_wake_ = false;
  if (error_) std::rethrow_exception(error_);
  if (!is_streamed_ && unfinished_count_ > 0) return std::nullopt;

  Batch batch{.choices = std::vector<ChoiceOutput>(choices_.size()), .is_last = unfinished_count_ == 0};
  bool retains_output = false;
  for (const auto [index, output] : std::views::enumerate(choices_)) {
    // The echo comes first, so a prompt's choices wait for its logprobs.
    if (!awaits_logprobs_[index / request_->sample_count]) std::swap(batch.choices[index], output);
    retains_output = retains_output || !output.tokens.empty();
  }
  if (!retains_output) batch_bytes_ = std::exchange(buffered_bytes_, 0);
  return batch;
}

void PendingRequest::cancel() {
  const std::scoped_lock lock(mutex_);
  cancel_locked();
}

bool PendingRequest::is_done() const {
  const std::scoped_lock lock(mutex_);
  return is_cancelled_ || unfinished_count_ == 0;
}

void PendingRequest::update_reservation() {
  reservation_.resize(input_bytes_ + std::max(min_output_bytes_, buffered_bytes_ + batch_bytes_));
}

void PendingRequest::cancel_locked() {
  is_cancelled_ = true;
  for (const std::stop_source& cancellation : cancellations_) cancellation.request_stop();
}

}  // namespace rankwise::server
