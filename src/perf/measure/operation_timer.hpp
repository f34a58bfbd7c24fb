#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>

#include "perf/measure/event_timer.hpp"
#include "perf/model/cost.hpp"

namespace rankwise {

/// The position of an operation in a run. Both indices start at 0.
struct SpanLocation {
  std::optional<Index> step;   ///< Unset before the first step.
  std::optional<Index> layer;  ///< Unset outside the decoder layers.
};

/// The device time interval of an operation or a collective.
struct TimedSpan {
  Cost cost;
  SpanLocation location;
  TimePoint start;
  TimePoint end;
};

/// Times everything that a rank enqueues. Passes the spans to `on_span` in order, delayed so that reading them does not
/// synchronize with the device. The destructor passes the remaining spans.
class OperationTimer final : public Observer {
 public:
  OperationTimer(Backend& backend, std::function<void(const TimedSpan&)> on_span);
  ~OperationTimer() override;

  void observe_operation(const Operation& operation, const std::function<void()>& enqueue) override;
  void observe_collective(Index bytes, const std::function<void()>& enqueue) override;
  void observe_marker(Marker marker) override;

 private:
  void time_span(const Cost& cost, const std::function<void()>& enqueue);
  void emit_oldest_span();

  const Backend& backend_;
  std::function<void(const TimedSpan&)> on_span_;
  std::unique_ptr<EventTimer> event_timer_;
  SpanLocation location_;
  std::deque<TimedSpan> pending_spans_;  ///< Their times are not yet read.
};

}  // namespace rankwise
