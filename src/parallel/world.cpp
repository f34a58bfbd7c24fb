#include "parallel/world.hpp"

#include <mpi.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <mutex>
#include <numeric>
#include <optional>
#include <ranges>
#include <sstream>
#include <thread>

#include "core/log.hpp"
#include "parallel/heartbeat.hpp"
#include "parallel/local_launcher.hpp"
#include "parallel/mpi_environment.hpp"

namespace rankwise {
namespace {

constexpr unsigned kAbortSeconds = 5;
constexpr Seconds kTimeoutAfterError{5};
constexpr std::chrono::microseconds kInitialPollInterval{100};
constexpr std::chrono::microseconds kMaxPollInterval{10'000};
constexpr std::chrono::microseconds kMaxIdlePollInterval{2'000};

Shard query_communicator_shard(MPI_Comm group) {
  Shard shard;
  MPI_Comm_rank(group, &shard.rank);
  MPI_Comm_size(group, &shard.size);
  return shard;
}

std::vector<std::string> gather_strings(MPI_Comm group, std::string_view local_data, bool to_all) {
  const Shard shard = query_communicator_shard(group);
  const auto size = static_cast<int>(local_data.size());
  std::vector<int> sizes(shard.size);
  MPI_Allgather(&size, 1, MPI_INT, sizes.data(), 1, MPI_INT, group);
  std::vector<int> offsets(shard.size);
  std::exclusive_scan(sizes.begin(), sizes.end(), offsets.begin(), 0);

  const bool receives = to_all || shard.rank == 0;
  std::string joined(receives ? offsets.back() + sizes.back() : 0, '\0');
  if (to_all) {
    MPI_Allgatherv(local_data.data(), size, MPI_BYTE, joined.data(), sizes.data(), offsets.data(), MPI_BYTE, group);
  } else {
    MPI_Gatherv(local_data.data(), size, MPI_BYTE, joined.data(), sizes.data(), offsets.data(), MPI_BYTE, 0, group);
  }
  std::vector<std::string> parts;
  for (int rank = 0; receives && rank < shard.size; ++rank) parts.push_back(joined.substr(offsets[rank], sizes[rank]));
  return parts;
}

bool is_request_complete(MPI_Request& request) {
  int done = 0;
  MPI_Test(&request, &done, MPI_STATUS_IGNORE);
  return done != 0;
}

/// A blocking MPI call would spin on a core that a slower rank could use. The poll interval grows with the wait.
/// Returns false if `timeout` expires first.
bool wait_at_barrier(Seconds timeout = Seconds::max()) {
  const auto start = std::chrono::steady_clock::now();
  MPI_Request barrier = MPI_REQUEST_NULL;
  MPI_Ibarrier(MPI_COMM_WORLD, &barrier);
  for (auto poll_interval = kInitialPollInterval; !is_request_complete(barrier); ++poll_interval) {
    if (std::chrono::steady_clock::now() - start > timeout) return false;
    std::this_thread::sleep_for(std::min(poll_interval, kMaxPollInterval));
  }
  return true;
}

/// Returns the message of the exception that `work` throws, or an empty string.
std::string run_and_get_error(const std::function<void()>& work) {
  try {
    work();
    return {};
  } catch (const std::bad_alloc&) {
    return "out of host memory; use more hosts or a smaller model";
  } catch (const std::exception& error) {
    return error.what();
  }
}

/// Formats the first entry of `properties` that `others` lacks. Each entry ends with a null character.
std::string describe_first_extra_property(const std::string& properties, const std::string& others) {
  std::istringstream stream(properties);
  for (std::string property; std::getline(stream, property, '\0');) {
    if (!('\0' + others).contains('\0' + property + '\0')) return fmt::format("`{:.80}`", property);
  }
  return "no such entry";
}

}  // namespace

struct World::Mpi {
  MPI_Comm host = MPI_COMM_NULL;
  int thread_level = 0;

  explicit Mpi(int requested_level) {
    MPI_Init_thread(nullptr, nullptr, requested_level, &thread_level);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
  }
  Mpi(const Mpi&) = delete;
  Mpi& operator=(const Mpi&) = delete;
  ~Mpi() { MPI_Finalize(); }
};

World::World(Seconds timeout) : timeout_(timeout) {
  if (!is_under_launcher()) return;
  configure_open_mpi();
  const Watchdog deadline = Watchdog::make_deadline(*this, "starting MPI",
                                                    "check that every rank started, that no firewall separates the "
                                                    "hosts, and that OMPI_MCA_btl_tcp_if_include names a "
                                                    "network that connects them");
  const bool has_timeout = timeout > Seconds(0);
  mpi_ = std::make_unique<Mpi>(has_timeout ? MPI_THREAD_MULTIPLE : MPI_THREAD_FUNNELED);
  shard_ = query_communicator_shard(MPI_COMM_WORLD);
  host_shard_ = query_communicator_shard(mpi_->host);
  const int task_count = get_launched_task_count().value_or(shard_.size);
  require(task_count == shard_.size,
          "the launcher started {} tasks, but MPI sees {}; use the mpirun of the MPI that rankwise was built with, or "
          "srun --mpi=pmix",
          task_count, shard_.size);
  if (has_timeout && mpi_->thread_level != MPI_THREAD_MULTIPLE) {
    abort("this MPI lacks MPI_THREAD_MULTIPLE, which heartbeats need; use another, or pass --timeout 0");
  }
  if (all_reduce_min(has_timeout ? 1 : 0) == 1 && shard_.size > 1) heartbeat_ = std::make_unique<Heartbeat>(*this);
}

World::World(SingleRank /*tag*/) : timeout_(kDefaultTimeout) {}

World::~World() {
  if (!mpi_) return;
  wait_at_barrier();
  const Watchdog deadline = Watchdog::make_deadline(*this, "finalizing MPI", "check whether a rank was stopped");
  heartbeat_.reset();
  mpi_.reset();
}

bool World::is_under_launcher() {
  // A Slurm step of one task needs no MPI.
  return std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr || get_launched_task_count().value_or(1) > 1;
}

std::expected<void, std::string> World::try_collectively(const std::function<void()>& work,
                                                         Seconds timeout_after_error) const {
  const std::string message = run_and_get_error(work);
  if (mpi_ && !wait_at_barrier(message.empty() ? Seconds::max() : timeout_after_error)) abort(message);
  for (const auto& [rank, rank_message] : std::views::enumerate(all_gather(message))) {
    if (rank_message.empty()) continue;
    return std::unexpected(rank == 0 ? rank_message : fmt::format("rank {}: {}", rank, rank_message));
  }
  return {};
}

void World::run_collectively(const std::function<void()>& work) const {
  if (const auto result = try_collectively(work, kTimeoutAfterError); !result) throw CollectiveError(result.error());
}

void World::require_same_on_all_ranks(std::string_view topic, const std::set<std::string>& properties,
                                      std::string_view hint) const {
  std::string local_data;
  for (const std::string& property : properties) local_data += property + '\0';
  const std::vector<std::string> gathered = all_gather(local_data);
  const auto mismatch =
      std::ranges::find_if(gathered, [&](const std::string& other) { return other != gathered.front(); });
  if (mismatch == gathered.end()) return;
  throw CollectiveError(fmt::format("the ranks' {} differ: rank 0 has {}, but rank {} has {}; {}", topic,
                                    describe_first_extra_property(gathered.front(), *mismatch),
                                    mismatch - gathered.begin(),
                                    describe_first_extra_property(*mismatch, gathered.front()), hint));
}

void World::abort(std::string_view message) const {
  static std::mutex first_caller;
  first_caller.lock();
  log_error(shard_.size == 1 ? std::string(message) : fmt::format("rank {}: {}", shard_.rank, message));
  alarm(kAbortSeconds);  // MPI_Abort waits for the launcher, which may have exited.
  // The local launcher terminates the other ranks when this one exits.
  if (mpi_ && !has_local_launcher()) MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
  std::_Exit(EXIT_FAILURE);
}

void World::abort_on_error(const std::function<void()>& work) const {
  if (const std::string message = run_and_get_error(work); !message.empty()) abort(message);
}

void World::wait_for_root() const {
  if (!mpi_) return;
  std::byte wake_byte{};
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibcast(&wake_byte, 1, MPI_BYTE, 0, MPI_COMM_WORLD, &request);
  for (auto poll_interval = kInitialPollInterval; !is_request_complete(request);
       poll_interval = std::min(2 * poll_interval, kMaxIdlePollInterval)) {
    std::this_thread::sleep_for(poll_interval);
  }
}

void World::broadcast(std::span<std::byte> bytes) const {
  if (mpi_) MPI_Bcast(bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE, 0, MPI_COMM_WORLD);
}

std::vector<std::string> World::gather(std::span<const std::byte> bytes) const {
  const std::string_view local_data(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  return mpi_ ? gather_strings(MPI_COMM_WORLD, local_data, false) : std::vector{std::string(local_data)};
}

std::vector<std::string> World::all_gather(std::string_view text) const {
  return mpi_ ? gather_strings(MPI_COMM_WORLD, text, true) : std::vector{std::string(text)};
}

std::vector<std::string> World::all_gather_on_host(std::string_view text) const {
  return mpi_ ? gather_strings(mpi_->host, text, true) : std::vector{std::string(text)};
}

Seconds World::all_reduce_max_duration(Seconds time) const {
  return std::chrono::nanoseconds(all_reduce_max(std::chrono::round<std::chrono::nanoseconds>(time).count()));
}

Index World::all_reduce_min(Index value) const {
  if (mpi_) MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT64_T, MPI_MIN, MPI_COMM_WORLD);
  return value;
}

}  // namespace rankwise
