// Each hidden case is a job with an injected fault. The case that follows it runs that job under mpirun.

#include <mpi.h>
#include <unistd.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "support/ranks.hpp"

namespace {

std::function<void(float*)> after_each_sum;

}  // namespace

// MPI's profiling interface lets a program wrap a call.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
int MPI_Allreduce(const void* source, void* target, int count, MPI_Datatype type, MPI_Op op, MPI_Comm group) {
  const int status = PMPI_Allreduce(source, target, count, type, op, group);
  if (type == MPI_FLOAT && after_each_sum) after_each_sum(static_cast<float*>(target));
  return status;
}

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
int MPI_Iallreduce(const void* source, void* target, int count, MPI_Datatype type, MPI_Op op, MPI_Comm group,
                   MPI_Request* request) {
  const int status = PMPI_Iallreduce(source, target, count, type, op, group, request);
  if (type != MPI_FLOAT || !after_each_sum) return status;
  PMPI_Wait(request, MPI_STATUS_IGNORE);
  after_each_sum(static_cast<float*>(target));
  return status;
}

namespace rankwise::testing {
namespace {

using Catch::Matchers::ContainsSubstring;

constexpr Seconds kShortTimeout{3};

std::string run_failing_job(const std::string& tag) {
  const CommandResult result = run_process(make_mpirun_command(3) + make_self_command(tag));
  CHECK(result.status != 0);
  return result.errors;
}

TEST_CASE("rank 2 gets a wrong sum", "[.][wrong-sum]") {
  if (get_world().get_shard().rank == 2) after_each_sum = [](float* values) { values[100] += 1; };
  get_world().abort_on_error([] { start_rank(get_world(), {.device = Device::cpu}); });
}

TEST_CASE("start-up rejects a communicator that returns a wrong sum") {
  CHECK_THAT(run_failing_job("[wrong-sum]"),
             ContainsSubstring("rank 2: the first all-reduce gave a wrong sum; check that"));
}

TEST_CASE("rank 1 never gets its sum", "[.][stuck-sum]") {
  const World short_timeout_world(kShortTimeout);
  if (short_timeout_world.get_shard().rank == 1) after_each_sum = [](float* /*values*/) { pause(); };
  start_rank(short_timeout_world, {.device = Device::cpu});
}

TEST_CASE("start-up times out on a communicator that hangs, and prints a hint") {
  CHECK_THAT(run_failing_job("[stuck-sum]"),
             ContainsSubstring("rank 1: the first all-reduce took more than 3 s") && ContainsSubstring("firewall"));
}

TEST_CASE("rank 1 keeps the others in a collective for longer than the timeout", "[.][slow-step]") {
  const World short_timeout_world(kShortTimeout);
  const Rank rank = start_rank(short_timeout_world, {.device = Device::cpu});
  if (rank.shard.rank == 1) std::this_thread::sleep_for(kShortTimeout * 1.5);
  std::uint64_t count = 1;
  rank.communicator->all_reduce(&count, 1, Reduction::sum);
  CHECK(count == 2);
}

TEST_CASE("a long step does not trigger the heartbeat timeout") {
  run_and_get_output(make_mpirun_command(2) + make_self_command("[slow-step]"));
}

TEST_CASE("rank 1 fails to load while the others are still loading", "[.][slow-load]") {
  get_world().run_collectively([] {
    require(get_world().get_shard().rank != 1, "a file is missing");
    pause();
  });
}

TEST_CASE("an error in set-up does not wait for slow ranks") {
  CHECK_THAT(run_failing_job("[slow-load]"), ContainsSubstring("rankwise: error: rank 1: a file is missing"));
}

TEST_CASE("a check fails on rank 1 while no rank will ever return", "[.][failed-check]") {
  const Watchdog watchdog(get_world(), [] { require(get_world().get_shard().rank != 1, "the network is down"); });
  pause();
}

TEST_CASE("a watchdog's check aborts the job without the main thread") {
  CHECK_THAT(run_failing_job("[failed-check]"), ContainsSubstring("rankwise: error: rank 1: the network is down"));
}

}  // namespace
}  // namespace rankwise::testing
