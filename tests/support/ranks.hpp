#pragma once

// Support for tests that need a rank. A case tagged [ranks] must pass at any world size: it runs in a single process,
// and again under mpirun. Every rank must reach every collective, so such a case uses CHECK, never REQUIRE.

#include "parallel/rank.hpp"
#include "support/backends.hpp"
#include "support/process.hpp"

namespace rankwise::testing {

inline const World& get_world() {
  static const World kWorld;
  return kWorld;
}

/// Skips the running test if there is no GPU.
inline Device require_gpu() {
  get_cuda_backends();
  return Device::cuda;
}

/// Returns one rank of a group whose other ranks do not exist. Its collectives are no-ops.
inline Rank make_isolated_rank(Device device, Shard shard = {}, DType type = DType::f32) {
  Rank rank{.shard = shard, .communicator = make_single_rank_communicator()};
  if (device == Device::cuda) {
    rank.backend = make_cuda_backend(type, {});
  } else {
    rank.backend = make_cpu_backend(type, 1);
  }
  return rank;
}

/// Runs this program's [ranks] cases for the device under mpirun.
inline void run_on_ranks(Device device, int rank_count) {
  run_and_get_output(make_mpirun_command(rank_count) +
                     make_self_command(device == Device::cuda ? "[ranks][cuda]" : "[ranks][cpu]"));
}

}  // namespace rankwise::testing

/// Defines a [cpu] and a [cuda] test case from one body, which sees a `Device device`.
#define DEVICE_TEST(name, tags) DEVICE_TEST_NAMED(INTERNAL_CATCH_UNIQUE_NAME(device_test), name, tags)
#define DEVICE_TEST_NAMED(body, name, tags)                                              \
  void body(::rankwise::Device device);                                                  \
  TEST_CASE(name " (cpu)", tags "[cpu]") { body(::rankwise::Device::cpu); }              \
  TEST_CASE(name " (cuda)", tags "[cuda]") { body(::rankwise::testing::require_gpu()); } \
  void body(::rankwise::Device device)
