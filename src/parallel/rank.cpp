#include "parallel/rank.hpp"

#include <algorithm>

#include "core/log.hpp"
#include "kernels/cuda/cuda_backend.hpp"
#include "kernels/transfer.hpp"
#include "parallel/affinity.hpp"
#include "parallel/mpi_environment.hpp"

namespace rankwise {
namespace {

constexpr int kMinCapability = 80;
constexpr Index kProbeValueCount = 4096;

std::vector<Gpu> find_usable_gpus(const RankOptions& options) {
  if (options.device == Device::cpu) return {};
  const std::vector<Gpu> visible = get_visible_gpus();
  std::vector<Gpu> gpus = options.gpus.empty() ? visible : std::vector<Gpu>{};
  for (const int index : options.gpus) {
    require(index >= 0 && index < std::ssize(visible), "--gpus names GPU {}, but {} are visible, with indices from 0",
            index, visible.size());
    gpus.push_back(visible[index]);
  }
  std::erase_if(gpus, [](const Gpu& gpu) { return gpu.capability < kMinCapability; });
  require(!gpus.empty() || (options.device == Device::automatic && options.gpus.empty()),
          "no GPU of compute capability 8.0 or later is visible, or this build has no CUDA backend; check nvidia-smi "
          "and CUDA_VISIBLE_DEVICES, or use --device cpu");
  return gpus;
}

/// Returns nothing where MPI's blocking all-reduce is better: it yields to ranks that share a core, and it is tuned for
/// the network between hosts.
std::optional<std::chrono::microseconds> select_spin_duration(const World& world, const CoreAssignment& cores) {
  if (cores.is_oversubscribed || world.get_host_shard().size < world.get_shard().size) return std::nullopt;
  // 300 µs exceeds the usual skew between ranks. An unbound rank may be spinning on the core that its peer needs.
  return std::chrono::microseconds(cores.is_exclusive ? 300 : 50);
}

TensorSplit select_tensor_split(const World& world, const RankOptions& options, const Rank& rank) {
  if (!options.splits_by_free_memory) return options.tensor_split;
  std::vector<Index> free_bytes;
  for (const std::string& text :
       world.all_gather(std::to_string(rank.backend->get_free_memory() / rank.ranks_per_device))) {
    free_bytes.push_back(std::stoll(text));
  }
  return TensorSplit::from_memory(free_bytes);
}

void start_on_cpu(const World& world, const RankOptions& options, const CoreAssignment& cores, Rank& rank) {
  world.run_collectively([&] {
    rank.backend = make_cpu_backend(options.dtype, rank.thread_count, {options.instruction_set, options.exact});
  });
  rank.ranks_per_device = world.get_host_shard().size;
  if (world.get_shard().size > 1) rank.communicator = make_mpi_communicator(select_spin_duration(world, cores));
}

void start_on_gpu(const World& world, const RankOptions& options, const Gpu& gpu, Rank& rank) {
  std::unique_ptr<CudaBackend> backend;
  world.run_collectively(
      [&] { backend = make_cuda_backend(options.dtype, {.gpu = gpu.index, .exact = options.exact}); });
  rank.gpu_uuid = gpu.uuid;
  rank.initial_free_gpu_memory = backend->get_free_memory();
  // A launcher may give each rank a different CUDA_VISIBLE_DEVICES, so only the UUID identifies a GPU.
  rank.ranks_per_device = static_cast<int>(std::ranges::count(world.all_gather(gpu.uuid), gpu.uuid));
  const bool gpus_are_shared = world.all_reduce_max(rank.ranks_per_device) > 1;
  if (gpus_are_shared && world.is_root()) {
    log_warning("there are fewer GPUs than ranks, so ranks share them; this is for testing, and is very slow");
  }
  if (world.get_shard().size > 1) {
    rank.communicator = add_direct_all_reduce(
        world, *backend, options.all_reduce, make_nccl_communicator(world, *backend, gpus_are_shared, options.overlap));
  } else if (rank.shard.size > 1 && options.all_reduce != AllReduceKind::nccl) {
    rank.communicator = make_loopback_communicator(*backend, rank.shard.size);
  }
  rank.backend = std::move(backend);
}

}  // namespace

Rank create_rank(const World& world, const RankOptions& options) {
  std::vector<Gpu> gpus;
  world.run_collectively([&] {
    options.tensor_split.require_size(world.get_shard().size);
    gpus = find_usable_gpus(options);
  });
  const bool on_gpus = world.all_reduce_min(std::ssize(gpus)) > 0;

  Rank rank{.shard = options.simulated_shard.value_or(world.get_shard())};
  const CoreAssignment cores = assign_cores(world, options.thread_count, !on_gpus && !options.thread_count);
  rank.thread_count = cores.thread_count;
  if (!cores.is_oversubscribed && world.get_shard().size > 1) disable_mpi_yield();
  if (on_gpus) {
    start_on_gpu(world, options, gpus[world.get_host_shard().rank % gpus.size()], rank);
  } else {
    start_on_cpu(world, options, cores, rank);
  }
  if (!options.simulated_shard) rank.shard.split = select_tensor_split(world, options, rank);
  if (options.exact) {
    world.require_same_on_all_ranks("devices", {rank.backend->get_device_kind()},
                                    "--exact needs one kind; choose it with --gpus or --instruction-set");
  }
  if (!rank.communicator) {
    rank.communicator = rank.shard.size > 1 ? make_stub_communicator(*rank.backend) : make_single_rank_communicator();
  }
  if (options.on_created) options.on_created(rank);
  return rank;
}

void verify_connection(const World& world, const Rank& rank) {
  const auto [index, size, split] = world.get_shard();
  if (size == 1) return;
  // Each value comes from one rank, and zeros from the others, so the sum is exact in any type.
  const Index count = round_up(size, kProbeValueCount);
  std::vector<float> expected(count);
  std::vector<float> local_values(count);
  for (Index i = 0; i < count; ++i) {
    expected[i] = static_cast<float>(1 + i % 251);
    if (i % size == index) local_values[i] = expected[i];
  }
  OwnedMatrix term;
  world.run_collectively([&] {
    term = rank.backend->make_matrix(1, count);
    upload_matrix(*rank.backend, local_values, term.view);
  });

  const std::string hint = rank.communicator->get_troubleshooting_hint();
  std::vector<float> sum;
  world.abort_on_error([&] {
    const Watchdog deadline = Watchdog::make_deadline(world, "the first all-reduce", hint);
    // The direct all-reduce is already verified.
    Communicator* const fallback = rank.communicator->get_fallback();
    sum = download_matrix(
        *rank.backend,
        (fallback != nullptr ? *fallback : *rank.communicator).all_reduce(Partial(term.view)).get_values());
  });
  world.run_collectively([&] { require(sum == expected, "the first all-reduce gave a wrong sum; {}", hint); });
}

Rank start_rank(const World& world, const RankOptions& options) {
  Rank rank = create_rank(world, options);
  verify_connection(world, rank);
  return rank;
}

}  // namespace rankwise
