#pragma once

// Combines the partial results of one launch's blocks with one store and one load. Each word is its own flag: an empty
// word holds `kSentinel`, a NaN that is never stored, and the single reader of a packet resets it. A launch that uses
// this has at most one block per SM, so that all its blocks are resident together.

#include "kernels/cuda/common/device.cuh"

namespace rankwise::cuda {

inline constexpr std::uint32_t kSentinel = ~0U;
/// About 20 s of polling, after which a kernel fails instead of hanging.
inline constexpr std::uint32_t kMaxPollCount = 1 << 26;
inline constexpr int kSplitsPerLane = 4;

/// Returns the number of splits that one warp can load at once.
inline int get_max_split_count(const DeviceProperties& device) {
  return std::min(device.sm_count, kWarpSize * kSplitsPerLane);
}

/// Returns log2 of the number of lanes that load `split_count` partial results, rounded up.
__device__ inline int get_lane_group_log2(int split_count) { return 32 - __clz((split_count - 1) / kSplitsPerLane); }

__device__ inline std::uint32_t avoid_sentinel(float value) { return min(__float_as_uint(value), kSentinel - 1); }

__device__ inline void store_partial(uint4* slot, float4 packet) {
  store_relaxed<Scope::gpu>(slot, uint4{avoid_sentinel(packet.x), avoid_sentinel(packet.y), avoid_sentinel(packet.z),
                                        avoid_sentinel(packet.w)});
}

/// Stores one word of a packet.
__device__ inline void store_partial(float* word, float value) {
  store_relaxed<Scope::gpu>(reinterpret_cast<std::uint32_t*>(word), avoid_sentinel(value));
}

/// Waits for `split_count` packets, which start at `first` and are `stride` apart. The remaining elements of `packets`
/// are set to `identity`.
__device__ inline void load_partials(uint4* first, int stride, int split_count, float4 identity,
                                     float4 (&packets)[kSplitsPerLane]) {
  const auto for_each_slot = [&](auto visit) {
#pragma unroll
    for (int split = 0; split < kSplitsPerLane; ++split) {
      visit(packets[split], first + split * stride, split < split_count);
    }
  };
  for_each_slot([&](float4& packet, uint4* /*slot*/, bool /*is_valid*/) { packet = identity; });
  for (std::uint32_t max_word = kSentinel, poll_count = 0; max_word == kSentinel; ++poll_count) {
    if (poll_count == kMaxPollCount) __trap();
    for_each_slot([](float4& packet, uint4* slot, bool is_valid) {
      auto words = std::bit_cast<uint4>(packet);
      load_relaxed_if<Scope::gpu>(is_valid, slot, words);
      packet = std::bit_cast<float4>(words);
    });
    max_word = 0;
    for_each_slot([&](float4& packet, uint4* /*slot*/, bool /*is_valid*/) {
      const auto get_max_word = [](float a, float b) { return max(__float_as_uint(a), __float_as_uint(b)); };
      max_word = max(max_word, max(get_max_word(packet.x, packet.y), get_max_word(packet.z, packet.w)));
    });
  }
  for_each_slot([](float4& /*packet*/, uint4* slot, bool is_valid) {
    if (is_valid) store_relaxed<Scope::gpu>(slot, uint4{kSentinel, kSentinel, kSentinel, kSentinel});
  });
}

}  // namespace rankwise::cuda
