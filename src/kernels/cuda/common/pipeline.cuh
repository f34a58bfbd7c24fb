#pragma once

// The parts of a pipeline of asynchronous copies to shared memory: mbarriers, and positions in a ring of stages.

#include "kernels/cuda/common/device.cuh"

namespace rankwise::cuda {

/// A multiple of 16 bytes to copy.
struct Transfer {
  SharedAddress target;
  const void* source;
  int bytes;
};

/// An mbarrier in shared memory. A phase ends when all its arrivals, and all bytes that they expect, are complete.
class Barrier {
 public:
  __device__ SharedAddress get_address() const { return get_shared_address(&state_); }
  __device__ void initialize(int arrival_count) { initialize_mbarrier(get_address(), arrival_count); }
  __device__ void arrive() { arrive_mbarrier(get_address()); }
  __device__ void arrive_after_copies() { arrive_mbarrier_after_copies(get_address()); }
  __device__ void arrive_expecting(int bytes) { arrive_mbarrier_expecting(get_address(), bytes); }
  __device__ void wait(int parity) { wait_for_mbarrier(get_address(), parity); }

  /// Returns the number of arrivals that a warp makes in `fill`.
  static constexpr int get_fill_arrival_count(bool hopper) { return hopper ? 1 : kWarpSize; }

  /// Starts a transfer without arriving. One thread calls it with `kHopper`, and otherwise a warp.
  template <bool kHopper>
  __device__ void start_transfer(const Transfer& transfer, CachePolicy policy) {
    const auto& [target, source, bytes] = transfer;
    if constexpr (kHopper) {
      copy_bulk(target, source, bytes, get_address(), policy);
    } else {
#pragma unroll 4
      for (int offset = get_lane_index() * 16; offset < bytes; offset += kWarpSize * 16) {
        copy_async(target + offset, static_cast<const std::byte*>(source) + offset);
      }
    }
  }

  /// A warp starts the transfers, and arrives when they are complete.
  template <bool kHopper, int kCount>
  __device__ void fill(const Transfer (&transfers)[kCount], CachePolicy policy) {
    if constexpr (kHopper) {
      if (elect_one()) {
        int bytes = 0;
        for (int i = 0; i < kCount; ++i) bytes += transfers[i].bytes;
        arrive_expecting(bytes);
        for (int i = 0; i < kCount; ++i) {
          if (transfers[i].bytes != 0) start_transfer<true>(transfers[i], policy);
        }
      }
      __syncwarp();
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) start_transfer<false>(transfers[i], policy);
      arrive_after_copies();
    }
  }

 private:
  std::uint64_t state_;
};

/// A stage index in a ring, with the parity of its barriers' phase.
struct RingPosition {
  int stage = 0;
  int parity = 0;

  __device__ void advance(int stage_count, int distance = 1) {
    stage += distance;
    if (stage < stage_count) return;
    stage -= stage_count;
    parity ^= 1;
  }
};

}  // namespace rankwise::cuda
