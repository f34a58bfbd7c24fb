#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "kernels/backend.hpp"
#include "parallel/partial.hpp"
#include "parallel/partition.hpp"

namespace rankwise {

class CudaBackend;
class World;

enum class Reduction : std::uint8_t { sum, max };
/// `automatic` selects the direct all-reduce if its verification succeeds, and NCCL otherwise.
enum class AllReduceKind : std::uint8_t { automatic, nccl, direct };

/// One side of a point-to-point transfer.
struct Message {
  int peer = 0;  ///< It may be this rank.
  Matrix data;
};

/// In-place collectives on device memory, enqueued in order with the backend's work.
class Communicator {
 public:
  Communicator() = default;
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  virtual ~Communicator() = default;

  /// Runs the deferred GEMM of `partial`, if it has one, and sums its term over all ranks.
  Reduced all_reduce(const Partial& partial);
  /// The same, but a large all-reduce may overlap the GEMMs before and after it. Only `Backend::run` may then read the
  /// result, and it must be the next use of the backend.
  Reduced all_reduce_overlapped(const Partial& partial);
  /// Reduces integers, so the result does not depend on the order of the ranks.
  virtual void all_reduce(std::uint64_t* values, Index count, Reduction reduction) = 0;
  /// Sends and receives concurrently. The messages between two ranks are matched in order, and have equal shapes.
  virtual void exchange(std::span<const Message> sends, std::span<const Message> receives) = 0;
  /// Runs a row-parallel GEMM and sums its output in one kernel, or does nothing and returns false.
  virtual bool try_gemm_and_sum(const LinearOp& /*op*/) { return false; }
  virtual OverlapModel get_overlap_model() const { return {}; }
  /// Enqueues `collective` after the backend's work so far, but lets later work run concurrently with it. Returns a
  /// function that makes later work wait for it instead.
  virtual std::function<void()> start_concurrently(const std::function<void()>& collective) {
    collective();
    return [] {};
  }
  /// Returns the communicator that takes the messages that are too large for this one, if there is one.
  virtual Communicator* get_fallback() const { return nullptr; }
  /// Returns the size of the largest message that does not go to the fallback.
  virtual Index get_max_message_bytes() const { return std::numeric_limits<Index>::max(); }
  /// Returns advice for an error message about a collective that hangs or returns wrong data.
  virtual std::string get_troubleshooting_hint() const { return {}; }

 private:
  /// Sums the computed term of `partial`: its values, or its fixed-point sums.
  void sum_term(const Partial& partial);
  virtual void sum(void* values, Index count, DType type) = 0;
};

/// For tp_size 1: every collective is a no-op.
std::unique_ptr<Communicator> make_single_rank_communicator();
/// For timing one simulated rank: each collective launches an empty kernel, and results are meaningless.
std::unique_ptr<Communicator> make_stub_communicator(Backend& backend);
/// With `spin_duration`, a rank polls an all-reduce for that long, and then sleeps between polls; MPI must not yield.
/// Without it, the all-reduce blocks in MPI. All ranks must agree on whether it is given.
std::unique_ptr<Communicator> make_mpi_communicator(std::optional<std::chrono::microseconds> spin_duration);
/// Connects on another thread, which the first collective waits for.
/// `gpus_are_shared` lets several ranks use one GPU through the loopback interface, which is slow.
std::unique_ptr<Communicator> make_nccl_communicator(const World& world, CudaBackend& backend, bool gpus_are_shared,
                                                     OverlapMode overlap);
/// Requires that a NCCL communicator exists.
std::string get_nccl_version();
/// Returns a communicator that reduces small messages directly between the GPUs, and leaves the others to `nccl`.
/// Collective: all ranks verify the direct all-reduce with real traffic, and select the same communicator.
std::unique_ptr<Communicator> add_direct_all_reduce(const World& world, CudaBackend& backend, AllReduceKind kind,
                                                    std::unique_ptr<Communicator> nccl);
/// For timing one simulated rank of `size`: the direct all-reduce runs in local memory, and results are meaningless.
std::unique_ptr<Communicator> make_loopback_communicator(CudaBackend& backend, int size);

}  // namespace rankwise
