// The direct all-reduce as a kernel of its own, for messages that no streaming GEMM produces.

#include "kernels/cuda/all_reduce.cuh"

namespace rankwise::cuda {
namespace {

constexpr int kAllReduceThreads = 256;

/// T is a floating-point type, or the `Sum` or `Max` of 64-bit unsigned integers.
template <class T>
__global__ void __launch_bounds__(kAllReduceThreads)
    all_reduce_packets(const __grid_constant__ PeerGroup group, PeerPacket* packets, unsigned packet_count) {
  __shared__ unsigned buffer_offset;
  chain_grid_dependency();
  if (threadIdx.x == 0) buffer_offset = AllReduceRound::acquire_buffer(group);
  const unsigned first = blockIdx.x * kAllReduceThreads + threadIdx.x;
  const unsigned stride = gridDim.x * kAllReduceThreads;
  const PeerPacket first_value = first < packet_count ? packets[first] : 0;
  __syncthreads();
  const AllReduceRound round(group, buffer_offset);
  // All sends precede all waits, since a peer's GEMM may wait for packets in another order.
  for (unsigned i = first; i < packet_count; i += stride) round.send(i, i == first ? first_value : packets[i]);
  for (unsigned i = first; i < packet_count; i += stride) {
    if constexpr (std::is_empty_v<T>) {
      unsigned long long result = 0;
      round.receive(i, [&](unsigned long long value) { result = T{}(result, value); });
      packets[i] = result;
    } else {
      store(reinterpret_cast<T*>(packets + i), round.receive_sums<T>(i));
    }
  }
}

template <class T>
void launch_packets(CudaStream& stream, const PeerGroup& group, void* data, Index bytes) {
  const Index packet_count = bytes / Index{sizeof(PeerPacket)};
  const Index block_count =
      std::min<Index>(stream.get_properties().sm_count, ceil_div(packet_count, kAllReduceThreads));
  launch(stream, all_reduce_packets<T>, {dim3(block_count), kAllReduceThreads}, group, static_cast<PeerPacket*>(data),
         packet_count);
}

}  // namespace

void launch_all_reduce_sum(CudaStream& stream, const PeerGroup& group, void* values, Index count, DType type) {
  dispatch_type(type, [&]<class T>(T) { launch_packets<T>(stream, group, values, count * get_element_size(type)); });
}

void launch_all_reduce_integers(CudaStream& stream, const PeerGroup& group, std::uint64_t* values, Index count,
                                bool is_max) {
  const auto launcher = is_max ? launch_packets<Max> : launch_packets<Sum>;
  launcher(stream, group, values, count * Index{sizeof(*values)});
}

}  // namespace rankwise::cuda
