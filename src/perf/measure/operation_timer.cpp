#include "perf/measure/operation_timer.hpp"

#include <utility>

#include "core/error.hpp"
#include "core/log.hpp"

namespace rankwise {
namespace {

/// Exceeds the span count of two steps, which is how far the host runs ahead of the device.
constexpr std::size_t kMaxPendingSpanCount = 4096;

class HostEventTimer final : public EventTimer {
 public:
  void record_event() override { pending_times_.push_back(TimePoint::clock::now()); }

  TimePoint pop_event_time() override {
    const TimePoint time = pending_times_.front();
    pending_times_.pop_front();
    return time;
  }

 private:
  std::deque<TimePoint> pending_times_;
};

}  // namespace

OperationTimer::OperationTimer(Backend& backend, std::function<void(const TimedSpan&)> on_span)
    : backend_(backend),
      on_span_(std::move(on_span)),
      event_timer_(backend.is_gpu() ? make_cuda_event_timer(backend) : std::make_unique<HostEventTimer>()) {}

OperationTimer::~OperationTimer() {
  if (std::uncaught_exceptions() > 0) return;  // The device may never reach the events.
  try {
    while (!pending_spans_.empty()) emit_oldest_span();
  } catch (const std::exception& error) {
    log_warning(fmt::format("could not read the last operations' times: {}", error.what()));
  }
}

void OperationTimer::observe_operation(const Operation& operation, const std::function<void()>& enqueue) {
  time_span(compute_cost(operation, backend_.get_dtype(), !backend_.is_gpu()), enqueue);
}

void OperationTimer::observe_collective(Index bytes, const std::function<void()>& enqueue) {
  time_span(compute_collective_cost(bytes), enqueue);
}

void OperationTimer::observe_marker(Marker marker) {
  switch (marker) {
    case Marker::step_begin: location_.step = location_.step.value_or(-1) + 1; break;
    case Marker::layer_begin: location_.layer = location_.layer.value_or(-1) + 1; break;
    case Marker::layers_end: location_.layer.reset(); break;
  }
}

void OperationTimer::time_span(const Cost& cost, const std::function<void()>& enqueue) {
  event_timer_->record_event();
  enqueue();
  event_timer_->record_event();
  pending_spans_.push_back({cost, location_});
  if (pending_spans_.size() > kMaxPendingSpanCount) emit_oldest_span();
}

void OperationTimer::emit_oldest_span() {
  TimedSpan& span = pending_spans_.front();
  span.start = event_timer_->pop_event_time();
  span.end = event_timer_->pop_event_time();
  on_span_(span);
  pending_spans_.pop_front();
}

}  // namespace rankwise
