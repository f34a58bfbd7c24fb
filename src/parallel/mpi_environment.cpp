#include "parallel/mpi_environment.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>

#include "core/parsing.hpp"
#include "parallel/session_directory.hpp"

namespace rankwise {
namespace {

/// Shared memory only. Probing the fabrics is most of start-up, and the TCP transport listens on every interface.
constexpr std::array<std::pair<const char*, const char*>, 2> kSingleHostTransports{
    {{"OMPI_MCA_pml", "ob1"}, {"OMPI_MCA_btl", "self,vader"}}};

bool is_yield_default = false;

/// Returns true if the process has an argument that is not an option, as a shell that runs a script has.
bool has_operand(pid_t process) {
  std::ifstream command_line(fmt::format("/proc/{}/cmdline", process));
  std::string argument;
  std::getline(command_line, argument, '\0');
  while (std::getline(command_line, argument, '\0')) {
    if (!argument.starts_with('-')) return true;
  }
  return false;
}

/// Returns true for a command typed into the shell of `srun --pty bash`. It inherits the variables of task 0, but the
/// step's other tasks do not run it. It differs from a task that a wrapper script starts in that the shell has no
/// script operand, or uses job control.
bool is_in_interactive_step() {
  if (std::getenv("SLURM_PTY_PORT") == nullptr || get_environment_number<int>("SLURM_PROCID").value_or(0) != 0) {
    return false;
  }
  const pid_t task = get_environment_number<pid_t>("SLURM_TASK_PID").value_or(0);
  return task != getpid() && (task != getpgrp() || !has_operand(task));
}

/// Keeps hwloc, which PMIx and Open MPI run at start-up, from loading GPU drivers and connecting to X displays.
void disable_hwloc_device_discovery() { setenv("HWLOC_COMPONENTS", "-gl,-opencl,-cuda,-nvml,-rsmi,-levelzero", 0); }

/// Open MPI 4 names its shared-memory transport `vader`, and Open MPI 5 `sm`, with `vader` as an alias.
const char* find_shared_memory_directory_setting() {
  const char* directory = std::getenv("OMPI_MCA_btl_vader_backing_directory");
  return directory != nullptr ? directory : std::getenv("OMPI_MCA_btl_sm_backing_directory");
}

/// Without this check, Open MPI reports that its peers are unreachable, or a rank gets SIGBUS.
void check_shared_memory() {
  const std::string transports = get_environment_variable("OMPI_MCA_btl", "^");
  const bool is_listed = transports.contains("vader") || transports.contains("sm");
  const bool uses_shared_memory = is_listed != transports.starts_with('^');
  // Open MPI uses its session directory if /dev/shm is not writable.
  if (!uses_shared_memory || find_shared_memory_directory_setting() != nullptr || access("/dev/shm", W_OK) != 0) return;
  try {
    check_free_space("/dev/shm", kMpiSegmentBytes);
  } catch (const Error& error) {
    fail("cannot create MPI's shared memory: {}; remove files from it, or enlarge it (docker run --shm-size)",
         error.what());
  }
}

}  // namespace

std::vector<std::string> get_environment_names() {
  std::vector<std::string> names;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    names.emplace_back(text.substr(0, text.find('=')));
  }
  return names;
}

std::optional<int> get_launched_task_count() {
  // Under Slurm, mpirun's ranks also inherit the task count of the step that started its daemons.
  if (const auto count = get_environment_number<int>("OMPI_COMM_WORLD_SIZE")) return count;
  if (is_in_interactive_step()) return std::nullopt;
  return get_environment_number<int>("PMI_SIZE").or_else([] {
    return get_environment_number<int>("SLURM_STEP_NUM_TASKS");
  });
}

void export_local_job_environment(int rank_count, const std::filesystem::path& session_directory) {
  // These would connect the ranks to an enclosing Slurm step's server, or move this job's server off loopback.
  constexpr std::array kInheritedPrefixes{"PMI_",        "PMIX_NAMESPACE", "PMIX_RANK",          "PMIX_SERVER_",
                                          "PMIX_DSTORE", "PMIX_GDS_",      "PMIX_SECURITY_MODE", "PMIX_MCA_ptl"};
  for (const std::string& name : get_environment_names()) {
    if (std::ranges::any_of(kInheritedPrefixes, [&](const char* prefix) { return name.starts_with(prefix); })) {
      unsetenv(name.c_str());
    }
  }
  disable_hwloc_device_discovery();
  for (const auto& [name, value] : kSingleHostTransports) setenv(name, value, 1);
  setenv("OMPI_MCA_coll", "^hcoll,ucc", 0);  // Both open network endpoints.
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"}) {
    setenv(name, std::to_string(rank_count).c_str(), 1);
  }
  if (find_shared_memory_directory_setting() == nullptr) {
    setenv("OMPI_MCA_btl_vader_backing_directory", session_directory.c_str(), 1);
  }
  setenv("OMPI_MCA_btl_vader_segment_size", std::to_string(kMpiSegmentBytes).c_str(), 0);
  // Open MPI 4 needs these to use a PMIx server that is neither mpirun's nor Slurm's, and to leave the ranks unbound.
  setenv("OMPI_MCA_ess", "pmi", 1);
  setenv("OMPI_MCA_schizo", "ompi", 1);
  setenv("OMPI_MCA_hwloc_base_binding_policy", "none", 1);
}

std::vector<std::string> get_local_rank_environment(int rank) {
  return {fmt::format("OMPI_COMM_WORLD_RANK={}", rank), fmt::format("OMPI_COMM_WORLD_LOCAL_RANK={}", rank)};
}

void configure_open_mpi() {
  // Spinning without yielding makes an all-reduce a thousand times slower once ranks share a core.
  is_yield_default = std::getenv("OMPI_MCA_mpi_yield_when_idle") == nullptr;
  setenv("OMPI_MCA_mpi_yield_when_idle", "1", 0);
  disable_hwloc_device_discovery();
  const auto local_rank_count = get_environment_number<int>("OMPI_COMM_WORLD_LOCAL_SIZE");
  if (local_rank_count && local_rank_count == get_launched_task_count()) {
    for (const auto& [name, value] : kSingleHostTransports) setenv(name, value, 0);
  }
  if (local_rank_count.value_or(2) > 1) check_shared_memory();
}

void disable_mpi_yield() {
  // The ranks' bindings are known only after MPI_Init has read the variable. Open MPI 4 and 5 export this setter.
  void* const setter = is_yield_default ? dlsym(RTLD_DEFAULT, "opal_progress_set_yield_when_idle") : nullptr;
  if (setter != nullptr) reinterpret_cast<bool (*)(bool)>(setter)(false);
}

}  // namespace rankwise
