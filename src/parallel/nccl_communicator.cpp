#include <nccl.h>

#include <cstdlib>
#include <future>
#include <optional>
#include <ranges>
#include <span>
#include <vector>

#include "kernels/cuda/common/side_stream.hpp"
#include "kernels/cuda/cuda_backend.hpp"
#include "parallel/communicator.hpp"
#include "parallel/nccl_library.hpp"
#include "parallel/world.hpp"

namespace rankwise {
namespace {

constexpr const char* kNcclHint =
    "run with NCCL_DEBUG=INFO, and try NCCL_P2P_DISABLE=1 (for IOMMU or ACS), a larger /dev/shm (in a container), "
    "NCCL_SOCKET_IFNAME=<interface> or NCCL_IB_DISABLE=1 (between hosts)";

struct Nccl {
  SharedLibrary library;
  RANKWISE_IMPORT(library, ncclGetVersion);
  RANKWISE_IMPORT(library, ncclGetUniqueId);
  RANKWISE_IMPORT(library, ncclCommInitRank);
  RANKWISE_IMPORT(library, ncclCommAbort);
  RANKWISE_IMPORT(library, ncclCommGetAsyncError);
  RANKWISE_IMPORT(library, ncclAllReduce);
  RANKWISE_IMPORT(library, ncclGroupStart);
  RANKWISE_IMPORT(library, ncclGroupEnd);
  RANKWISE_IMPORT(library, ncclSend);
  RANKWISE_IMPORT(library, ncclRecv);
  RANKWISE_IMPORT(library, ncclGetErrorString);
  RANKWISE_IMPORT(library, ncclGetLastError);

  void check(ncclResult_t result) const {
    if (result == ncclSuccess) return;
    fail("NCCL: {}: {}; {}", ncclGetErrorString(result), ncclGetLastError(nullptr), kNcclHint);
  }
};

/// Estimates of a large all-reduce's rate, and of the SMs that NCCL occupies for it.
struct Link {
  double message_bytes_per_second;
  int sm_count;
};

Link select_link(const World& world, const CudaBackend& backend) {
  constexpr Link kNvLink{200e9, 24};
  constexpr Link kPcieOrNetwork{12e9, 4};
  const bool is_slow = world.get_host_shard().size < world.get_shard().size || backend.has_pcie_peer();
  return world.all_reduce_max(is_slow ? 1 : 0) > 0 ? kPcieOrNetwork : kNvLink;
}

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(const World& world, CudaBackend& backend, OverlapMode overlap)
      : backend_(backend), link_(select_link(world, backend)), side_stream_(backend.get_stream(), link_.sm_count) {
    const cuda::DeviceProperties& device = backend.get_stream().get_properties();
    const Index teraflops = world.all_reduce_max(Index{device.sm_count} * (device.hopper ? 6 : 2));
    overlap_model_ = {overlap, link_.message_bytes_per_second, 1e12 * static_cast<double>(teraflops),
                      static_cast<double>(link_.sm_count) / static_cast<double>(world.all_reduce_max(device.sm_count))};
    ncclUniqueId id{};
    world.run_collectively([&] {
      nccl_ = std::make_unique<Nccl>(load_nccl(world.get_host_shard().size == world.get_shard().size));
      if (world.is_root()) nccl_->check(nccl_->ncclGetUniqueId(&id));
    });
    world.broadcast(std::as_writable_bytes(std::span(&id, 1)));
    connection_ = std::async(std::launch::async, [this, &world, id] { connect(world, id); });
  }

  ~NcclCommunicator() override {
    connection_.wait();
    watchdog_.reset();
    nccl_->ncclCommAbort(group_);  // Unlike ncclCommDestroy, this does not wait for peers, which may be gone.
  }

  std::string get_troubleshooting_hint() const override { return kNcclHint; }

  void all_reduce(std::uint64_t* values, Index count, Reduction reduction) override {
    enqueue(values, count, ncclUint64, reduction == Reduction::sum ? ncclSum : ncclMax);
  }

  OverlapModel get_overlap_model() const override { return overlap_model_; }
  std::function<void()> start_concurrently(const std::function<void()>& collective) override {
    return side_stream_.start([&](cudaStream_t stream) {
      all_reduce_stream_ = stream;
      collective();
      all_reduce_stream_ = backend_.get_stream().get_handle();
    });
  }

  /// NCCL transfers contiguous memory, so strided matrices pass through scratch memory.
  void exchange(std::span<const Message> sends, std::span<const Message> receives) override {
    connection_.wait();
    cuda::CudaStream& stream = backend_.get_stream();
    std::vector<Message> packed(std::from_range, sends);
    packed.append_range(receives);
    assign_contiguous_memory(packed);
    const std::span packed_sends = std::span(packed).first(sends.size());
    const std::span packed_receives = std::span(packed).last(receives.size());

    for (const auto& [source, target] : std::views::zip(sends, packed_sends)) copy_matrix(source.data, target.data);
    nccl_->check(nccl_->ncclGroupStart());
    for (const auto& [peer, data] : packed_sends) {
      nccl_->check(nccl_->ncclSend(data.data, data.get_byte_count(), ncclInt8, peer, group_, stream.get_handle()));
    }
    for (const auto& [peer, data] : packed_receives) {
      nccl_->check(nccl_->ncclRecv(data.data, data.get_byte_count(), ncclInt8, peer, group_, stream.get_handle()));
    }
    nccl_->check(nccl_->ncclGroupEnd());
    for (const auto& [source, target] : std::views::zip(packed_receives, receives)) {
      copy_matrix(source.data, target.data);
    }
  }

 private:
  /// Removes the gaps between rows, and moves each matrix that had any to scratch memory.
  void assign_contiguous_memory(std::span<Message> messages) const {
    std::vector<Matrix*> moved;
    Index bytes = 0;
    for (auto& [peer, data] : messages) {
      if (std::exchange(data.stride, data.column_count) == data.column_count || data.row_count == 1) continue;
      moved.push_back(&data);
      bytes += data.get_byte_count();
    }
    std::byte* memory = backend_.get_stream().get_scratch(bytes);
    for (Matrix* matrix : moved) matrix->data = std::exchange(memory, memory + matrix->get_byte_count());
  }

  void copy_matrix(const Matrix& source, const Matrix& target) const {
    if (source.data == target.data) return;
    cuda::CudaStream& stream = backend_.get_stream();
    const Index element_size = get_element_size(source.type);
    cuda::check(cudaMemcpy2DAsync(target.data, target.stride * element_size, source.data, source.stride * element_size,
                                  source.column_count * element_size, source.row_count, cudaMemcpyDeviceToDevice,
                                  stream.get_handle()),
                "cudaMemcpy2DAsync");
    stream.disable_next_pdl();
  }

  void connect(const World& world, const ncclUniqueId& id) {
    world.abort_on_error([&] {
      const Watchdog deadline = Watchdog::make_deadline(world, "connecting NCCL", kNcclHint);
      backend_.make_current();
      nccl_->check(nccl_->ncclCommInitRank(&group_, world.get_shard().size, id, world.get_shard().rank));
      watchdog_.emplace(world, [this] { check_network(); });
    });
  }

  /// A network failure leaves kernels waiting, and is reported only as an asynchronous error.
  void check_network() const {
    ncclResult_t state = ncclSuccess;
    nccl_->check(nccl_->ncclCommGetAsyncError(group_, &state));
    if (state != ncclInProgress) nccl_->check(state);
  }

  void sum(void* values, Index count, DType type) override {
    const ncclDataType_t half_type = type == DType::f16 ? ncclFloat16 : ncclBfloat16;
    enqueue(values, count, type == DType::f32 ? ncclFloat32 : half_type, ncclSum);
  }

  void enqueue(void* values, Index count, ncclDataType_t type, ncclRedOp_t reduction) {
    connection_.wait();
    nccl_->check(nccl_->ncclAllReduce(values, values, count, type, reduction, group_, all_reduce_stream_));
  }

  CudaBackend& backend_;
  Link link_;
  cuda::SideStream side_stream_;
  OverlapModel overlap_model_;
  cudaStream_t all_reduce_stream_ = backend_.get_stream().get_handle();
  std::unique_ptr<Nccl> nccl_;
  ncclComm_t group_ = nullptr;
  std::optional<Watchdog> watchdog_;
  std::future<void> connection_;  ///< Initializes `group_` and `watchdog_`.
};

}  // namespace

std::string get_nccl_version() {
  int code = 0;
  Nccl{SharedLibrary("libnccl.so.2")}.ncclGetVersion(&code);
  return fmt::format("{}.{}.{}", code / 10000, code / 100 % 100, code % 100);
}

std::unique_ptr<Communicator> make_nccl_communicator(const World& world, CudaBackend& backend, bool gpus_are_shared,
                                                     OverlapMode overlap) {
  if (gpus_are_shared) {
    // NCCL rejects two ranks on one GPU unless their host ids differ.
    setenv("NCCL_HOSTID", fmt::format("rankwise-{}", world.get_shard().rank).c_str(), 1);
    if (overlap == OverlapMode::automatic) overlap = OverlapMode::off;
  }
  return std::make_unique<NcclCommunicator>(world, backend, overlap);
}

}  // namespace rankwise
