#include <deque>
#include <utility>

#include "kernels/cuda/common/stream.hpp"
#include "kernels/cuda/cuda_backend.hpp"
#include "perf/measure/event_timer.hpp"

namespace rankwise {
namespace {

class CudaEventTimer final : public EventTimer {
 public:
  explicit CudaEventTimer(CudaBackend& backend)
      : stream_(backend.get_stream().get_handle()), origin_event_(record_pooled_event()) {
    cuda::check(cudaEventSynchronize(origin_event_.get()), "cudaEventSynchronize");
    origin_time_ = TimePoint::clock::now();
  }

  void record_event() override { pending_events_.push_back(record_pooled_event()); }

  TimePoint pop_event_time() override {
    Event event = std::move(pending_events_.front());
    pending_events_.pop_front();
    float milliseconds = 0;
    cuda::check(cudaEventSynchronize(event.get()), "a kernel or a copy");
    cuda::check(cudaEventElapsedTime(&milliseconds, origin_event_.get(), event.get()), "cudaEventElapsedTime");
    const std::chrono::duration<double, std::milli> elapsed(milliseconds);
    const TimePoint time = origin_time_ + std::chrono::duration_cast<TimePoint::duration>(elapsed);
    // Advance the origin, because a float of milliseconds has microsecond resolution for only a few seconds.
    if (elapsed > std::chrono::seconds(1)) {
      std::swap(origin_event_, event);
      origin_time_ = time;
    }
    free_events_.push_back(std::move(event));
    return time;
  }

 private:
  using Event = cuda::Owned<cudaEvent_t>;

  Event record_pooled_event() {
    if (free_events_.empty()) {
      cudaEvent_t created = nullptr;
      cuda::check(cudaEventCreate(&created), "cudaEventCreate");
      free_events_.emplace_back(created, &cudaEventDestroy);
    }
    Event event = std::move(free_events_.back());
    free_events_.pop_back();
    cuda::check(cudaEventRecord(event.get(), stream_), "cudaEventRecord");
    return event;
  }

  cudaStream_t stream_;
  std::deque<Event> free_events_;
  std::deque<Event> pending_events_;
  Event origin_event_;
  TimePoint origin_time_;
};

}  // namespace

std::unique_ptr<EventTimer> make_cuda_event_timer(Backend& backend) {
  return std::make_unique<CudaEventTimer>(dynamic_cast<CudaBackend&>(backend));
}

}  // namespace rankwise
