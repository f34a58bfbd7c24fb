#pragma once

// The environment variables through which launchers, Open MPI and rankwise configure each other.

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace rankwise {

std::vector<std::string> get_environment_names();

/// Returns the number of tasks that a launcher started this process among, if one did.
std::optional<int> get_launched_task_count();

/// For the local launcher: sets the variables that all ranks inherit, and removes those of any enclosing launcher.
void export_local_job_environment(int rank_count, const std::filesystem::path& session_directory);
/// For the local launcher: returns the NAME=VALUE entries that differ among ranks.
std::vector<std::string> get_local_rank_environment(int rank);

/// For a rank, before MPI starts: sets defaults that the user's variables override. Throws if /dev/shm is full.
void configure_open_mpi();
/// Stops Open MPI from calling sched_yield while it waits, unless the user has set `mpi_yield_when_idle`. Call it only
/// if every rank has its own core: ranks that share one need the yield, but it gives a whole time slice to any other
/// process.
void disable_mpi_yield();

}  // namespace rankwise
