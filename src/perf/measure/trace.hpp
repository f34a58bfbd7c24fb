#pragma once

#include <deque>
#include <memory>

#include "core/files.hpp"
#include "parallel/world.hpp"
#include "perf/measure/operation_timer.hpp"

namespace rankwise {

/// Records a timeline of each rank's operations for Perfetto. When full, it drops the oldest spans.
class TraceRecorder {
 public:
  /// The total over all ranks.
  static constexpr Index kMaxSpanCount = 250'000;

  /// Collective: synchronizes the ranks' time origin.
  explicit TraceRecorder(const World& world, Index max_span_count = kMaxSpanCount);

  /// The recorder must outlive the observer. Its spans are complete once the observer is destroyed.
  std::unique_ptr<Observer> make_observer(Backend& backend);
  /// Writes Chrome's trace event format. Collective; `file` is needed only on the root.
  void write(OutputFile* file) const;

 private:
  std::string serialize_local_events() const;

  const World& world_;
  Index capacity_;
  TimePoint origin_;
  std::deque<TimedSpan> spans_;
  Index dropped_count_ = 0;
};

}  // namespace rankwise
