#pragma once

#include <string>
#include <vector>

#include "parallel/rank.hpp"

namespace rankwise {

/// The host and device of one rank.
struct Placement {
  std::string host;
  std::string device;
  std::string cpu_model;
  std::vector<int> cores;  ///< The physical cores in its affinity mask.
  std::string gpu;         ///< A UUID; empty on the CPU.
  int threads = 1;
  bool shares_device = false;  ///< Another rank is time-sliced on its cores or its GPU.
};

/// The hardware and software on which a measurement ran.
struct RunEnvironment {
  std::vector<Placement> ranks;
  int host_count = 1;
  std::string transport;
  std::string rankwise_version;
  std::string mpi_version;
  std::string nccl_version;  ///< This and `cuda_version` are empty if the library is not in use.
  std::string cuda_version;
};

/// Collective.
RunEnvironment gather_run_environment(const World& world, const Rank& rank);

/// Returns the current UTC time in ISO 8601 format.
std::string get_current_date();

/// Returns this process's resident memory, or on a GPU the rank's share of the device memory in use, in bytes.
Index get_memory_in_use(const Rank& rank);

}  // namespace rankwise
