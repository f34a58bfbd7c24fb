#pragma once

#include <algorithm>
#include <cstddef>
#include <expected>
#include <functional>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/error.hpp"
#include "parallel/partition.hpp"
#include "parallel/watchdog.hpp"

namespace rankwise {

class Heartbeat;

/// An error that all ranks throw together, so that one rank reports it and all exit cleanly.
class CollectiveError : public Error {
 public:
  using Error::Error;
};

/// The ranks of this job, and their host-side collectives. Every rank must call the collectives in the same order; only
/// the aborts are local. A process creates one World. Without a launcher it has one rank, and MPI is never initialized.
class World {
 public:
  static constexpr Seconds kDefaultTimeout{60};

  /// The job aborts if a rank is unresponsive, or a connection step runs, for longer than `timeout`. 0 disables this.
  explicit World(Seconds timeout = kDefaultTimeout);
  /// Creates a world of this process alone, even under a launcher. It may coexist with the job's world.
  struct SingleRank {};
  explicit World(SingleRank tag);
  World(const World&) = delete;
  World& operator=(const World&) = delete;
  ~World();

  /// Returns true if a launcher, such as mpirun or srun, started this process.
  static bool is_under_launcher();

  Shard get_shard() const { return shard_; }
  /// Returns this rank's index and the rank count within its host.
  Shard get_host_shard() const { return host_shard_; }
  bool is_root() const { return shard_.rank == 0; }
  Seconds get_timeout() const { return timeout_; }

  /// Runs `work`. If it throws on any rank, all ranks throw the lowest rank's error as a `CollectiveError`. Ranks that
  /// finish early sleep while they wait. A failed rank waits for a few seconds only, and then aborts the job.
  void run_collectively(const std::function<void()>& work) const;
  /// Like `run_collectively`, but returns the error message on all ranks. A failed rank waits for the others for
  /// `timeout_after_error`.
  std::expected<void, std::string> try_collectively(const std::function<void()>& work,
                                                    Seconds timeout_after_error = Seconds::max()) const;
  /// Like `run_collectively`, but only the root rank runs `work`.
  void run_on_root(const std::function<void()>& work) const {
    run_collectively(is_root() ? work : [] {});
  }
  /// Throws a `CollectiveError` that shows the first difference, unless all ranks pass the same `properties`.
  void require_same_on_all_ranks(std::string_view topic, const std::set<std::string>& properties,
                                 std::string_view hint) const;

  /// Logs `message` and terminates the job, for an error that cannot be sent to ranks that may be inside a collective.
  /// Any thread may call it. It runs no destructor, so it never waits for a device.
  [[noreturn]] void abort(std::string_view message) const;
  /// Runs `work`, and aborts if it throws.
  void abort_on_error(const std::function<void()>& work) const;

  /// Blocks the other ranks, without spinning, until the root rank calls it. They wake within a few milliseconds.
  void wait_for_root() const;
  /// Copies the root rank's `bytes` to all ranks.
  void broadcast(std::span<std::byte> bytes) const;
  /// Returns every rank's bytes in rank order on the root rank, and an empty vector on the others.
  std::vector<std::string> gather(std::span<const std::byte> bytes) const;
  /// Like `gather`, for arrays of trivially copyable values.
  template <class T>
  std::vector<std::vector<T>> gather_arrays(const std::vector<T>& local_array) const {
    std::vector<std::vector<T>> arrays;
    for (const std::string& bytes : gather(std::as_bytes(std::span(local_array)))) {
      std::vector<T>& array = arrays.emplace_back(bytes.size() / sizeof(T));
      std::ranges::copy(std::as_bytes(std::span(bytes)), std::as_writable_bytes(std::span(array)).begin());
    }
    return arrays;
  }
  /// Like `gather`, for one value from each rank.
  template <class T>
  std::vector<T> gather_values(const T& local_value) const {
    std::vector<T> values;
    for (const std::vector<T>& array : gather_arrays(std::vector{local_value})) values.push_back(array.front());
    return values;
  }
  /// Returns every rank's `text` in rank order, on all ranks.
  std::vector<std::string> all_gather(std::string_view text) const;
  /// Like `all_gather`, among the ranks of this host.
  std::vector<std::string> all_gather_on_host(std::string_view text) const;
  template <class T>
  T broadcast_value(T value) const {
    broadcast(std::as_writable_bytes(std::span(&value, 1)));
    return value;
  }
  /// Replaces a contiguous container of trivially copyable `values` with the root rank's.
  template <class Container>
  void broadcast_container(Container& values) const {
    values.resize(broadcast_value(values.size()));
    broadcast(std::as_writable_bytes(std::span(values)));
  }
  Index all_reduce_min(Index value) const;
  Index all_reduce_max(Index value) const { return -all_reduce_min(-value); }
  Seconds all_reduce_max_duration(Seconds time) const;

 private:
  struct Mpi;
  Seconds timeout_;
  Shard shard_;
  Shard host_shard_;
  std::unique_ptr<Mpi> mpi_;
  std::unique_ptr<Heartbeat> heartbeat_;
};

}  // namespace rankwise
