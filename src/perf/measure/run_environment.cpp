#include "perf/measure/run_environment.hpp"

#include <fmt/chrono.h>
#include <mpi.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <fstream>

#include "core/json.hpp"
#include "parallel/affinity.hpp"

namespace rankwise {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Placement, host, device, cpu_model, cores, gpu, threads, shares_device)

namespace {

std::string read_cpu_model() {
  std::ifstream cpu_info("/proc/cpuinfo");
  for (std::string line; std::getline(cpu_info, line);) {
    const std::size_t separator = line.find(": ");
    if (line.starts_with("model name") && separator != std::string::npos) return line.substr(separator + 2);
  }
  return "unknown";
}

Placement get_local_placement(const Rank& rank) {
  std::array<char, HOST_NAME_MAX + 1> host{};
  gethostname(host.data(), HOST_NAME_MAX);
  Placement placement{host.data(),      rank.backend->get_description(), read_cpu_model(), {}, rank.gpu_uuid,
                      rank.thread_count};
  for (int core = 0; const char flag : get_core_binding()) {
    if (flag == '1') placement.cores.push_back(core);
    ++core;
  }
  return placement;
}

/// Returns true if several ranks put more than one thread on any core of `local_placement`, assuming that each rank
/// spreads its threads evenly over its cores.
bool shares_cores(const Placement& local_placement, const std::vector<Placement>& on_host) {
  return std::ranges::any_of(local_placement.cores, [&](int core) {
    double threads = 0;
    int rank_count = 0;
    for (const Placement& rank : on_host) {
      if (!std::ranges::binary_search(rank.cores, core)) continue;
      threads += rank.threads / static_cast<double>(rank.cores.size());
      ++rank_count;
    }
    return rank_count > 1 && threads > 1 + 1e-6;
  });
}

std::vector<Placement> parse_placements(const std::vector<std::string>& serialized) {
  std::vector<Placement> placements;
  placements.reserve(serialized.size());
  for (const std::string& text : serialized) placements.push_back(Json::parse(text));
  return placements;
}

std::string get_transport(const RunEnvironment& environment, bool is_direct) {
  if (environment.ranks.size() == 1) return "none";
  const std::string_view topology = environment.host_count == 1 ? "on one host" : "between hosts";
  if (environment.ranks.front().gpu.empty()) return fmt::format("MPI {}", topology);
  const bool has_shared_gpu = std::ranges::any_of(environment.ranks, &Placement::shares_device);
  return fmt::format("{}NCCL {}", is_direct ? "direct and " : "",
                     has_shared_gpu ? "over sockets, since ranks share a GPU" : topology);
}

std::string get_mpi_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  const std::string_view version = text.data();
  return std::string(version.substr(0, version.find_first_of(",\n")));
}

}  // namespace

RunEnvironment gather_run_environment(const World& world, const Rank& rank) {
  const bool is_gpu = rank.backend->is_gpu();
  Placement local_placement;
  world.run_collectively([&] { local_placement = get_local_placement(rank); });
  const std::vector<Placement> on_host = parse_placements(world.all_gather_on_host(Json(local_placement).dump()));
  local_placement.shares_device = is_gpu ? rank.ranks_per_device > 1 : shares_cores(local_placement, on_host);

  const std::vector<std::string> first_on_host = world.all_gather(world.get_host_shard().rank == 0 ? "yes" : "no");
  RunEnvironment environment{.ranks = parse_placements(world.all_gather(Json(local_placement).dump())),
                             .host_count = static_cast<int>(std::ranges::count(first_on_host, "yes")),
                             .rankwise_version = RANKWISE_VERSION,
                             .mpi_version = get_mpi_version()};
  environment.transport = get_transport(environment, rank.communicator->get_fallback() != nullptr);
  if (is_gpu) environment.cuda_version = RANKWISE_CUDA_VERSION;
  if (is_gpu && environment.ranks.size() > 1) environment.nccl_version = get_nccl_version();
  return environment;
}

std::string get_current_date() {
  return fmt::format("{:%FT%TZ}", std::chrono::floor<std::chrono::seconds>(std::chrono::system_clock::now()));
}

Index get_memory_in_use(const Rank& rank) {
  if (rank.backend->is_gpu()) {
    return (rank.initial_free_gpu_memory - rank.backend->get_free_memory()) / rank.ranks_per_device;
  }
  Index mapped = 0;
  Index resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  return resident * sysconf(_SC_PAGESIZE);
}

}  // namespace rankwise
