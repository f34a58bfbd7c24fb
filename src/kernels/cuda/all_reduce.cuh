#pragma once

// The direct all-reduce's protocol. Each rank stores every packet of its message in every rank's inbox, then polls its
// own inbox and combines the packets in rank order, so that all ranks get the same bits. A packet is its own flag: it
// is nonzero once it has arrived, and its reader zeroes it again. Packets are addressed by their index in the message,
// so ranks may divide a message among blocks differently, or use different kernels.
//
// Rounds alternate between two buffers. A rank can start round n + 2 only after every peer has sent round n + 1,
// which a peer does after its kernel for round n, and so that kernel's zeroing, is complete.

#include "kernels/cuda/common/device.cuh"
#include "kernels/cuda/peer_group.hpp"

namespace rankwise::cuda {

/// One block's view of one round.
class AllReduceRound {
 public:
  /// Returns the offset of this round's buffer. One thread of each block calls it, after the grid dependency wait.
  /// The blocks' increments add up to `kPeriod`, so all of them see the same round, and a graph can be replayed.
  __device__ static unsigned acquire_buffer(const PeerGroup& group) {
    constexpr unsigned kPeriod = 1 << 16;
    const unsigned increment = blockIdx.x + blockIdx.y == 0 ? kPeriod - (gridDim.x * gridDim.y - 1) : 1;
    return atomicAdd(group.round_counter, increment) / kPeriod % 2 * group.size * group.max_packet_count;
  }

  __device__ AllReduceRound(const PeerGroup& group, unsigned buffer_offset) : group_(group), offset_(buffer_offset) {}

  __device__ void send(unsigned index, PeerPacket value) const {
    const PeerPacket packet = (value == kReserved ? kSubstitute : value) ^ kReserved;
#pragma unroll
    for (int rank = 0; rank < kMaxPeers; ++rank) {
      if (rank < group_.size) store_relaxed<Scope::system>(group_.outboxes[rank] + (offset_ + index), packet);
    }
  }

  /// Waits for every rank's packet `index`, and calls `combine(value)` for each in rank order.
  template <class Combine>
  __device__ void receive(unsigned index, const Combine& combine) const {
    PeerPacket* const first = group_.inbox + (offset_ + index);
    PeerPacket packets[kMaxPeers] = {};
    std::uint64_t start_ns = 0;
    for (unsigned poll_count = 1;; ++poll_count) {
      int missing_rank = -1;
#pragma unroll
      for (int rank = 0; rank < kMaxPeers; ++rank) {
        load_relaxed_if<Scope::system>(rank < group_.size, first + rank * group_.max_packet_count, packets[rank]);
      }
#pragma unroll
      for (int rank = 0; rank < kMaxPeers; ++rank) {
        if (rank < group_.size && packets[rank] == 0) missing_rank = rank;
      }
      if (missing_rank < 0 || (poll_count % kPollsPerCheck == 0 && has_timed_out(missing_rank, start_ns))) break;
    }
#pragma unroll
    for (int rank = 0; rank < kMaxPeers; ++rank) {
      if (rank >= group_.size) break;
      first[rank * group_.max_packet_count] = 0;
      combine(packets[rank] ^ kReserved);
    }
  }

  /// A packet holds this many values of a floating-point type.
  template <class T>
  static constexpr int kValueCount = sizeof(PeerPacket) / sizeof(T);

  template <class T>
  __device__ void send_values(unsigned index, const Floats<kValueCount<T>>& values) const {
    send(index, std::bit_cast<PeerPacket>(pack_values<T>(values)));
  }

  /// Returns the f32 sums of the ranks' values.
  template <class T>
  __device__ Floats<kValueCount<T>> receive_sums(unsigned index) const {
    Floats<kValueCount<T>> sums = {};
    receive(index, [&](PeerPacket value) {
      const auto terms = std::bit_cast<Packed<T, kValueCount<T>>>(value).unpack();
#pragma unroll
      for (int i = 0; i < kValueCount<T>; ++i) sums.values[i] += terms.values[i];
    });
    return sums;
  }

 private:
  // The one value that cannot be sent, and what is sent instead. They differ only in a NaN's payload as f32, f16 or
  // bf16. They exceed every fixed-point sum, and their low word is no token's.
  static constexpr PeerPacket kReserved = 0x7FFF'FFFF'8000'7FFF;
  static constexpr PeerPacket kSubstitute = 0x7FFF'FFFE'8000'7FFF;
  static constexpr unsigned kPollsPerCheck = 1024;

  /// After one timeout, every later poll gives up too, and the host reports the error at its next fence.
  __device__ bool has_timed_out(int missing_rank, std::uint64_t& start_ns) const {
    if (*group_.missing_rank >= 0) return true;
    if (start_ns == 0) start_ns = read_global_timer();
    if (read_global_timer() - start_ns < group_.timeout_ns) return false;
    *group_.missing_rank = missing_rank;
    return true;
  }

  const PeerGroup& group_;
  unsigned offset_;
};

}  // namespace rankwise::cuda
