#include <catch2/catch_test_macros.hpp>

#include "support/device_data.hpp"
#include "support/ranks.hpp"

namespace rankwise::testing {
namespace {

TEST_CASE("one rank's error is thrown on all, and later collectives still work", "[ranks][cpu]") {
  const auto [rank, size, split] = get_world().get_shard();
  std::string message;
  try {
    get_world().run_collectively([last = rank == size - 1] { require(!last, "injected error"); });
  } catch (const CollectiveError& error) {
    message = error.what();
  }
  CHECK(message == (size == 1 ? "injected error" : fmt::format("rank {}: injected error", size - 1)));
  CHECK(get_world().all_reduce_min(10 - rank) == 11 - size);
  CHECK(get_world().broadcast_value(7 + rank) == 7);
}

TEST_CASE("differing properties are reported with the first difference", "[ranks][cpu]") {
  const auto [rank, size, split] = get_world().get_shard();
  std::string message;
  try {
    get_world().require_same_on_all_ranks("pets", {"cat", "dog"}, "");
    get_world().require_same_on_all_ranks("pets", {"cat", rank == size - 1 ? "dogfish" : "dog", "eel"}, "choose one");
  } catch (const CollectiveError& error) {
    message = error.what();
  }
  const std::string expected =
      fmt::format("the ranks' pets differ: rank 0 has `dog`, but rank {} has `dogfish`; choose one", size - 1);
  CHECK(message == (size == 1 ? "" : expected));
}

TEST_CASE("texts of any length are gathered in rank order", "[ranks][cpu]") {
  std::vector<std::string> texts;
  while (std::ssize(texts) < get_world().get_shard().size) texts.emplace_back(texts.size(), 'a' + texts.size());
  const std::string& local_text = texts[get_world().get_shard().rank];
  CHECK(get_world().all_gather(local_text) == texts);
  CHECK(get_world().all_gather_on_host(local_text) == texts);
  CHECK(get_world().gather(std::as_bytes(std::span(local_text))) ==
        (get_world().is_root() ? texts : std::vector<std::string>{}));
}

TEST_CASE("collectives add floats, and add and compare integers as unsigned", "[ranks][cpu]") {
  const Rank rank = start_rank(get_world(), {.device = Device::cpu});
  const auto size = static_cast<std::uint64_t>(rank.shard.size);
  const OwnedMatrix term = rank.backend->make_matrix(2, 5);
  upload(*rank.backend, HostMatrix(2, 5, rank.shard.rank + 1), term.view);
  const Reduced sum = rank.communicator->all_reduce(Partial(term.view));
  CHECK(download(*rank.backend, sum.get_values()) == HostMatrix(2, 5, rank.shard.size * (rank.shard.size + 1) / 2.0));

  constexpr std::uint64_t kTopBit = 1ULL << 63;
  std::uint64_t total = get_world().is_root() ? kTopBit : 1;
  std::uint64_t maximum = total;
  rank.communicator->all_reduce(&total, 1, Reduction::sum);
  rank.communicator->all_reduce(&maximum, 1, Reduction::max);
  CHECK(total == kTopBit + size - 1);
  CHECK(maximum == kTopBit);
}

TEST_CASE("an all-reduce is exact whether or not a rank sleeps while its peer is late", "[ranks][cpu]") {
  const auto [rank, size, split] = get_world().get_shard();
  if (size == 1) return;  // A single process does not start MPI.
  using SpinDuration = std::optional<std::chrono::microseconds>;
  for (const SpinDuration spin_duration : {SpinDuration(), SpinDuration(50)}) {
    const auto communicator = make_mpi_communicator(spin_duration);
    for (const Index count : {1, 100'000}) {
      std::vector<std::uint64_t> values(count, rank + 1);
      if (rank == 1) std::this_thread::sleep_for(std::chrono::milliseconds(2));
      communicator->all_reduce(values.data(), count, Reduction::sum);
      CHECK(std::ranges::count(values, std::uint64_t(size * (size + 1) / 2)) == count);
    }
  }
}

TEST_CASE("the [ranks] cases pass under mpirun") { run_on_ranks(Device::cpu, 3); }

}  // namespace
}  // namespace rankwise::testing
