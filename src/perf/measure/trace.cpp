#include "perf/measure/trace.hpp"

#include <iterator>

#include "core/log.hpp"

namespace rankwise {
namespace {

/// Returns a time origin shared by all ranks. Ranks on one host share a clock; hosts are aligned to within the latency
/// of one reduction.
TimePoint synchronize_time_origin(const World& world) {
  world.all_reduce_min(0);
  const std::string now = std::to_string(TimePoint::clock::now().time_since_epoch().count());
  return TimePoint(TimePoint::duration(std::stoll(world.all_gather_on_host(now).front())));
}

double to_microseconds(TimePoint::duration time) { return std::chrono::duration<double, std::micro>(time).count(); }

/// Returns a JSON member with its leading comma, or nothing if `index` is unset.
std::string format_index_member(std::string_view key, std::optional<Index> index) {
  return index ? fmt::format(R"(,"{}":{})", key, *index) : "";
}

}  // namespace

TraceRecorder::TraceRecorder(const World& world, Index max_span_count)
    : world_(world), capacity_(max_span_count / world.get_shard().size), origin_(synchronize_time_origin(world)) {}

std::unique_ptr<Observer> TraceRecorder::make_observer(Backend& backend) {
  return std::make_unique<OperationTimer>(backend, [this](const TimedSpan& span) {
    spans_.push_back(span);
    if (std::ssize(spans_) <= capacity_) return;
    spans_.pop_front();
    ++dropped_count_;
  });
}

std::string TraceRecorder::serialize_local_events() const {
  const int track = world_.get_shard().rank + 1;  // Perfetto reserves thread 0 for the idle task.
  std::string text = fmt::format(R"({{"ph":"M","name":"thread_name","pid":1,"tid":{},"args":{{"name":"rank {}"}}}},)"
                                 "\n",
                                 track, track - 1);
  for (const auto& [cost, location, start, end] : spans_) {
    fmt::format_to(std::back_inserter(text),
                   R"({{"ph":"X","name":"{}","cat":"{}","pid":1,"tid":{},"ts":{:.3f},"dur":{:.3f},)"
                   R"("args":{{"bytes":{:.0f},"flops":{:.0f}{}{}}}}},)"
                   "\n",
                   cost.name, to_string(cost.category), track, to_microseconds(start - origin_),
                   to_microseconds(end - start), cost.bytes, cost.flops, format_index_member("step", location.step),
                   format_index_member("layer", location.layer));
  }
  return text;
}

void TraceRecorder::write(OutputFile* file) const {
  const std::string local_events = serialize_local_events();
  const std::vector<std::string> events_by_rank = world_.gather(std::as_bytes(std::span(local_events)));
  const Index max_dropped_count = world_.all_reduce_max(dropped_count_);
  world_.run_on_root([&] {
    file->write("{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n");
    for (const std::string& events : events_by_rank) file->write(events);
    file->write(R"({"ph":"M","name":"process_name","pid":1,"args":{"name":"rankwise"}}]})"
                "\n");
    file->commit();
    if (max_dropped_count == 0) return;
    log_warning(fmt::format("the trace keeps each rank's last {} operations; up to {} earlier ones were dropped",
                            capacity_, max_dropped_count));
  });
}

}  // namespace rankwise
