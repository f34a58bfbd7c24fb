#pragma once

#include <chrono>
#include <memory>
#include <span>
#include <string>

#include "kernels/cuda/cuda_backend.hpp"
#include "kernels/cuda/peer_group.hpp"

namespace rankwise::cuda {

/// One rank's end of an all-reduce in which kernels write to their peers' memory. The ranks are on one host. After one
/// of the `connect` functions, all of them enqueue the same messages in the same order.
class DirectAllReduce {
 public:
  /// A poll that exceeds `timeout` makes the backend's next fence throw. Zero means no timeout.
  DirectAllReduce(CudaBackend& backend, int rank, int size, Index max_bytes, std::chrono::duration<double> timeout);
  DirectAllReduce(const DirectAllReduce&) = delete;
  DirectAllReduce& operator=(const DirectAllReduce&) = delete;
  ~DirectAllReduce();

  /// Returns the inbox's CUDA IPC handle, for `connect_processes`.
  std::string export_inbox() const;
  /// Maps the other ranks' inboxes. Throws if this GPU cannot access one of them.
  void connect_processes(std::span<const std::string> handles);
  PeerPacket* get_inbox() const { return group_.inbox; }
  /// `inboxes` are every rank's, as this process addresses them.
  void connect(std::span<PeerPacket* const> inboxes);
  /// Does every rank's stores and polls in local memory, to time one rank alone. Results are meaningless.
  void connect_loopback();
  void set_timeout(std::chrono::duration<double> timeout);

  /// Returns whether the functions below take a message of this size.
  bool accepts(Index bytes) const;
  /// Sums in f32 in rank order, and rounds once.
  void sum(void* values, Index count, DType type);
  void reduce_integers(std::uint64_t* values, Index count, bool is_max);
  /// Runs a row-parallel GEMM and sums its output in the same kernel, with the bits of `sum`. Returns false, having
  /// done nothing, if no such kernel takes `op`. Ranks need not agree on that.
  bool try_gemm_and_sum(const LinearOp& op);

 private:
  CudaStream& stream_;
  int rank_;
  Buffer inbox_;
  Buffer round_counter_;
  Buffer missing_rank_;
  std::vector<Buffer> mapped_inboxes_;
  PeerGroup group_;
};

}  // namespace rankwise::cuda
