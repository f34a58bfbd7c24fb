#pragma once

#include <functional>

#include "kernels/cuda/common/stream.hpp"

namespace rankwise::cuda {

/// A stream of high priority, for communication that runs concurrently with the kernels of `main_stream`.
class SideStream {
 public:
  /// While work is pending here, `main_stream` sizes its grids for `reserved_sm_count` fewer SMs.
  SideStream(CudaStream& main_stream, int reserved_sm_count);

  /// Calls `enqueue` with this stream, which is ordered after the main stream's work so far. Returns a function, to be
  /// called once, that orders the main stream's later work after what `enqueue` has added.
  std::function<void()> start(const std::function<void(cudaStream_t)>& enqueue);

 private:
  CudaStream& main_stream_;
  int reserved_sm_count_;
  int pending_count_ = 0;
  Owned<cudaStream_t> handle_{nullptr, &cudaStreamDestroy};
};

}  // namespace rankwise::cuda
