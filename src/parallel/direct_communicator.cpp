// Chooses between the direct all-reduce, for small messages among the GPUs of one host, and NCCL.

#include <bit>

#include "core/log.hpp"
#include "kernels/cuda/direct_all_reduce.hpp"
#include "parallel/communicator.hpp"
#include "parallel/peer_access.hpp"
#include "parallel/world.hpp"

namespace rankwise {
namespace {

/// A rank sends its message to every rank, so the limit on a message is this over tp_size. Beyond it, NCCL's rings,
/// which send each value about twice, are faster.
constexpr Index kMaxSentBytes = 4 << 20;
constexpr Index kMaxSentBytesOverPcie = 256 << 10;
constexpr Seconds kVerificationTimeout{5};
constexpr Seconds kPeerTestTimeout{2};

class DirectCommunicator final : public Communicator {
 public:
  DirectCommunicator(std::unique_ptr<cuda::DirectAllReduce> direct, Index max_message_bytes,
                     std::unique_ptr<Communicator> fallback)
      : direct_(std::move(direct)), max_message_bytes_(max_message_bytes), fallback_(std::move(fallback)) {}

  void all_reduce(std::uint64_t* values, Index count, Reduction reduction) override {
    if (!direct_->accepts(count * Index{sizeof(*values)})) return fallback_->all_reduce(values, count, reduction);
    direct_->reduce_integers(values, count, reduction == Reduction::max);
  }
  void exchange(std::span<const Message> sends, std::span<const Message> receives) override {
    fallback_->exchange(sends, receives);
  }
  bool try_gemm_and_sum(const LinearOp& op) override { return direct_->try_gemm_and_sum(op); }
  OverlapModel get_overlap_model() const override { return fallback_->get_overlap_model(); }
  std::function<void()> start_concurrently(const std::function<void()>& collective) override {
    return fallback_->start_concurrently(collective);
  }
  Communicator* get_fallback() const override { return fallback_.get(); }
  Index get_max_message_bytes() const override { return max_message_bytes_; }
  std::string get_troubleshooting_hint() const override { return fallback_->get_troubleshooting_hint(); }

 private:
  void sum(void* values, Index count, DType type) override {
    if (direct_->accepts(count * get_element_size(type))) return direct_->sum(values, count, type);
    fallback_->all_reduce(Partial({values, type, 1, count, count}));
  }

  std::unique_ptr<cuda::DirectAllReduce> direct_;
  Index max_message_bytes_;
  std::unique_ptr<Communicator> fallback_;
};

/// Fills every slot of both buffers twice, and compares the sums with the ones that the host computes. Peer access can
/// be reported as available and still drop writes, with an IOMMU or ACS.
void verify_traffic(Shard shard, Backend& backend, cuda::DirectAllReduce& direct, Index count) {
  constexpr int kRoundCount = 4;
  const int rank = shard.rank;
  const int size = shard.size;
  const Index bytes = count * Index{sizeof(std::uint64_t)};
  const Buffer buffer = backend.allocate(bytes);
  std::vector<std::uint64_t> values(count);
  for (int round = 0; round < kRoundCount; ++round) {
    const auto get_term = [&](Index term_rank, Index index) {
      return generate_random_bits(round * size + term_rank, index) >> 8;
    };
    for (Index i = 0; i < count; ++i) values[i] = get_term(rank, i);
    backend.copy(buffer.get(), values.data(), bytes);
    direct.reduce_integers(get_data<std::uint64_t>(buffer), count, false);
    backend.copy(values.data(), buffer.get(), bytes);
    backend.synchronize();
    for (Index i = 0; i < count; ++i) {
      for (Index term_rank = 0; term_rank < size; ++term_rank) values[i] -= get_term(term_rank, i);
    }
    require(std::ranges::count(values, 0) == count, "rank {} received wrong data from its peers", rank);
  }
}

/// Runs a two-rank direct all-reduce with host rank `peer`, if it exists. All ranks of the host call it together.
PeerAccess test_peer(const World& world, CudaBackend& backend, int peer) {
  constexpr Index kWordCount = 4096;
  const Shard host = world.get_host_shard();
  const Shard pair{host.rank < peer ? 0 : 1, 2};
  std::optional<cuda::DirectAllReduce> direct;
  std::string handle;
  // Runs `step` if both ranks have succeeded so far.
  bool is_connected = peer < host.size;
  const auto run_step = [&](const std::function<void()>& step) {
    try {
      if (is_connected) step();
    } catch (const Error&) {
      is_connected = false;
    }
    const bool has_succeeded = is_connected;
    const std::vector<std::string> statuses = world.all_gather_on_host(has_succeeded ? "ok" : "");
    is_connected = has_succeeded && !statuses[peer].empty();
    return has_succeeded;
  };
  run_step([&] { handle = direct.emplace(backend, pair.rank, 2, 8 * kWordCount, kPeerTestTimeout).export_inbox(); });
  const std::vector<std::string> handles = world.all_gather_on_host(handle);
  run_step([&] { direct->connect_processes(std::array{handles[peer], handles[peer]}); });
  const bool is_mapped = is_connected;
  const bool is_verified = run_step([&] { verify_traffic(pair, backend, *direct, kWordCount); });
  if (!is_mapped) return PeerAccess::unavailable;
  return is_verified ? PeerAccess::verified : PeerAccess::broken;
}

}  // namespace

std::vector<PeerAccess> test_peer_access(const World& world, const std::string& gpu_uuid) {
  std::unique_ptr<CudaBackend> backend;
  world.run_collectively([&] {
    const std::vector<Gpu> gpus = get_visible_gpus();
    backend = make_cuda_backend(DType::f32, {.gpu = std::ranges::find(gpus, gpu_uuid, &Gpu::uuid)->index});
  });
  // In each round, the XOR of the ranks' indices pairs them, so that disjoint pairs are tested concurrently.
  const Shard host = world.get_host_shard();
  std::vector<PeerAccess> links(std::bit_ceil<unsigned>(host.size), PeerAccess::verified);
  for (int round = 1; round < std::ssize(links); ++round) {
    links[host.rank ^ round] = test_peer(world, *backend, host.rank ^ round);
  }
  links.resize(host.size);
  return links;
}

std::unique_ptr<Communicator> add_direct_all_reduce(const World& world, CudaBackend& backend, AllReduceKind kind,
                                                    std::unique_ptr<Communicator> nccl) {
  if (kind == AllReduceKind::nccl) return nccl;
  const auto [rank, size, split] = world.get_shard();
  if (size > cuda::kMaxPeers || world.all_reduce_min(world.get_host_shard().size) < size) {
    world.run_collectively([&] {
      require(kind == AllReduceKind::automatic,
              "--all-reduce direct needs at most {} ranks on one host; use --all-reduce auto", cuda::kMaxPeers);
    });
    return nccl;
  }
  const bool is_pcie = size > 2 && world.all_reduce_max(backend.has_pcie_peer() ? 1 : 0) > 0;
  const Index max_bytes = (is_pcie ? kMaxSentBytesOverPcie : kMaxSentBytes) / size / 8 * 8;
  std::unique_ptr<cuda::DirectAllReduce> direct;
  std::string handle;
  // A failed rank waits for the others, whose polls may not have timed out yet.
  auto result = world.try_collectively([&] {
    direct = std::make_unique<cuda::DirectAllReduce>(backend, rank, size, max_bytes, kVerificationTimeout);
    handle = direct->export_inbox();
  });
  const std::vector<std::string> handles = world.all_gather(handle);
  if (result) result = world.try_collectively([&] { direct->connect_processes(handles); });
  if (result) {
    result = world.try_collectively([&] {
      // Lost writes end a small message sooner than a large one, each of whose packets is polled in turn.
      for (const Index count : {Index{1}, max_bytes / 8}) verify_traffic(world.get_shard(), backend, *direct, count);
    });
  }
  if (!result) {
    const std::string& error = result.error();
    world.run_collectively([&] { require(kind == AllReduceKind::automatic, "{}; use --all-reduce nccl", error); });
    if (world.is_root()) log_warning(fmt::format("using NCCL for every all-reduce, because {}", error));
    return nccl;
  }
  direct->set_timeout(world.get_timeout());
  return std::make_unique<DirectCommunicator>(std::move(direct), max_bytes, std::move(nccl));
}

std::unique_ptr<Communicator> make_loopback_communicator(CudaBackend& backend, int size) {
  if (size > cuda::kMaxPeers) return make_stub_communicator(backend);
  auto direct = std::make_unique<cuda::DirectAllReduce>(backend, 0, size, kMaxSentBytes / size, World::kDefaultTimeout);
  direct->connect_loopback();
  return std::make_unique<DirectCommunicator>(std::move(direct), kMaxSentBytes / size, make_stub_communicator(backend));
}

}  // namespace rankwise
