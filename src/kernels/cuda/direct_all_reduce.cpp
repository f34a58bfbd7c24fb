#include "kernels/cuda/direct_all_reduce.hpp"

#include <cstring>
#include <limits>

#include "core/error.hpp"
#include "kernels/cuda/common/launches.hpp"
#include "kernels/cuda/gemm/gemm.hpp"
#include "kernels/cuda/gemm/weights.hpp"

namespace rankwise::cuda {
namespace {

constexpr Index kPacketBytes = sizeof(PeerPacket);

}  // namespace

DirectAllReduce::DirectAllReduce(CudaBackend& backend, int rank, int size, Index max_bytes,
                                 std::chrono::duration<double> timeout)
    : stream_(backend.get_stream()),
      rank_(rank),
      inbox_(backend.allocate(2 * size * round_up(max_bytes, kPacketBytes))),
      round_counter_(backend.allocate_array<unsigned>(1)),
      missing_rank_(backend.allocate_staging(sizeof(int))),
      group_{.size = size,
             .max_packet_count = static_cast<unsigned>(ceil_div(max_bytes, kPacketBytes)),
             .inbox = get_data<PeerPacket>(inbox_),
             .round_counter = get_data<unsigned>(round_counter_),
             .missing_rank = get_data<int>(missing_rank_)} {
  require(size <= kMaxPeers, "the direct all-reduce joins at most {} ranks, got {}", kMaxPeers, size);
  set_timeout(timeout);
  *group_.missing_rank = -1;
  backend.synchronize();  // The inbox must be zeroed before a peer learns its address.
  stream_.set_error_check([this] {
    const int missing_rank = *group_.missing_rank;
    require(missing_rank < 0, "the direct all-reduce timed out: rank {} received no data from rank {} in {:g} s", rank_,
            missing_rank, static_cast<double>(group_.timeout_ns) / 1e9);
  });
}

DirectAllReduce::~DirectAllReduce() { stream_.set_error_check({}); }

std::string DirectAllReduce::export_inbox() const {
  cudaIpcMemHandle_t handle{};
  check(cudaIpcGetMemHandle(&handle, inbox_.get()), "cudaIpcGetMemHandle");
  return {reinterpret_cast<const char*>(&handle), sizeof(handle)};
}

void DirectAllReduce::connect_processes(std::span<const std::string> handles) {
  std::vector<PeerPacket*> inboxes(group_.size, group_.inbox);
  for (int rank = 0; rank < group_.size; ++rank) {
    if (rank == rank_) continue;
    cudaIpcMemHandle_t handle{};
    std::memcpy(&handle, handles[rank].data(), sizeof(handle));
    void* inbox = nullptr;
    const cudaError_t status = cudaIpcOpenMemHandle(&inbox, handle, cudaIpcMemLazyEnablePeerAccess);
    cudaGetLastError();  // The caller may fall back to NCCL, whose launches must not report this error.
    require(status == cudaSuccess, "rank {} cannot map the memory of rank {}: {}", rank_, rank,
            cudaGetErrorString(status));
    inboxes[rank] =
        get_data<PeerPacket>(mapped_inboxes_.emplace_back(static_cast<std::byte*>(inbox), &cudaIpcCloseMemHandle));
  }
  connect(inboxes);
}

void DirectAllReduce::connect(std::span<PeerPacket* const> inboxes) {
  // Each rank starts with another peer, so that the ranks' stores do not converge on one GPU.
  for (int i = 0; i < group_.size; ++i) {
    group_.outboxes.at(i) = inboxes[(rank_ + 1 + i) % group_.size] + Index{rank_} * group_.max_packet_count;
  }
}

void DirectAllReduce::connect_loopback() {
  for (int i = 0; i < group_.size; ++i) group_.outboxes.at(i) = group_.inbox + Index{i} * group_.max_packet_count;
}

void DirectAllReduce::set_timeout(std::chrono::duration<double> timeout) {
  constexpr double kMaxNanoseconds = 1e19;
  const double nanoseconds = timeout.count() > 0 ? timeout.count() * 1e9 : kMaxNanoseconds;
  group_.timeout_ns = static_cast<std::uint64_t>(std::min(nanoseconds, kMaxNanoseconds));
}

bool DirectAllReduce::accepts(Index bytes) const {
  return bytes > 0 && bytes % kPacketBytes == 0 && bytes / kPacketBytes <= group_.max_packet_count;
}

void DirectAllReduce::sum(void* values, Index count, DType type) {
  launch_all_reduce_sum(stream_, group_, values, count, type);
}

void DirectAllReduce::reduce_integers(std::uint64_t* values, Index count, bool is_max) {
  launch_all_reduce_integers(stream_, group_, values, count, is_max);
}

bool DirectAllReduce::try_gemm_and_sum(const LinearOp& op) {
  const auto* store = std::get_if<StoreEpilogue>(&op.epilogue);
  if (store == nullptr || op.bias != nullptr) return false;
  const Matrix& output = store->output;
  const bool is_fusable = output.type == op.input.type && output.column_count == output.stride &&
                          accepts(output.get_byte_count()) && supports_streaming_gemm(op, false);
  if (is_fusable && !try_quantized_gemm(stream_, op, group_)) {
    launch_streaming_gemm(stream_, op, DeviceWeight::materialize(stream_, *op.weight), false, group_);
  }
  return is_fusable;
}

}  // namespace rankwise::cuda
