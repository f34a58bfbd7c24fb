#include "kernels/cuda/common/side_stream.hpp"

#include <algorithm>
#include <limits>

namespace rankwise::cuda {

SideStream::SideStream(CudaStream& main_stream, int reserved_sm_count)
    : main_stream_(main_stream),
      reserved_sm_count_(std::min(reserved_sm_count, main_stream.get_properties().sm_count / 4)) {
  constexpr int kHighestPriority = std::numeric_limits<int>::min();  // CUDA clamps it to the valid range.
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, kHighestPriority), "cudaStreamCreateWithPriority");
  handle_.reset(stream);
}

std::function<void()> SideStream::start(const std::function<void(cudaStream_t)>& enqueue) {
  const auto input_ready = record_event(main_stream_.get_handle(), cudaEventDisableTiming);
  check(cudaStreamWaitEvent(handle_.get(), input_ready.get(), 0), "cudaStreamWaitEvent");
  enqueue(handle_.get());
  if (pending_count_++ == 0) main_stream_.add_sms(-reserved_sm_count_);
  return [this, done = record_event(handle_.get(), cudaEventDisableTiming)] {
    check(cudaStreamWaitEvent(main_stream_.get_handle(), done.get(), 0), "cudaStreamWaitEvent");
    main_stream_.disable_next_pdl();
    if (--pending_count_ == 0) main_stream_.add_sms(reserved_sm_count_);
  };
}

}  // namespace rankwise::cuda
