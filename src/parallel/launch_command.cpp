#include "parallel/launch_command.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <ranges>

#include "core/files.hpp"
#include "core/parsing.hpp"
#include "parallel/mpi_environment.hpp"
#include "parallel/session_directory.hpp"

namespace rankwise {
namespace {

/// Removes comments and blank lines, and terminates every line.
std::string normalize_hostfile(std::string_view text) {
  std::string normalized;
  for (const auto range : std::views::split(text, '\n')) {
    std::string_view line(range);
    line = line.substr(0, std::min(line.find('#'), line.find("//")));
    line = line.substr(0, line.find_last_not_of(" \t") + 1);
    if (!line.empty()) normalized += fmt::format("{}\n", line);
  }
  return normalized;
}

/// mpirun and srun take the argument ":" for the start of another program, so a shell script carries it instead.
std::vector<std::string> escape_separators(const std::vector<std::string>& command) {
  if (!std::ranges::contains(command, ":")) return command;
  std::vector<std::string> wrapped{"/bin/sh", "-c", "exec", "sh"};
  for (int index = 0; const std::string& argument : command) {
    if (argument == ":") {
      wrapped[2] += " :";
    } else {
      wrapped[2] += fmt::format(R"( "${{{}}}")", ++index);
      wrapped.push_back(argument);
    }
  }
  return wrapped;
}

std::vector<std::string> make_mpirun_prefix(std::optional<int> rank_count) {
  constexpr Index kSessionBytes = 1 << 20;
  try {
    check_free_space(get_temporary_root(), kSessionBytes);
  } catch (const Error& error) {
    fail("mpirun cannot create its session directory: {}; set TMPDIR to a directory with free space", error.what());
  }
  std::vector<std::string> prefix{"mpirun", "--allow-run-as-root", "--bind-to", "none"};
  if (rank_count) prefix.insert(prefix.end(), {"-np", std::to_string(*rank_count)});
  return prefix;
}

/// With one NCCL_HOSTID, NCCL would take all hosts for the same one.
bool is_forwarded_variable(std::string_view name) {
  return name.starts_with("HF_") || (name.starts_with("NCCL_") && name != "NCCL_HOSTID") ||
         name == "HUGGING_FACE_HUB_TOKEN" || name == "LD_LIBRARY_PATH" || name == "SSL_CERT_FILE" ||
         name == "XDG_CACHE_HOME";
}

int get_slurm_count(const char* name) { return std::max(1, get_environment_number<int>(name).value_or(1)); }

std::vector<std::string> make_srun_prefix(const std::string& plugin, std::optional<int> rank_count) {
  std::vector<std::string> prefix{"srun", "--mpi=" + plugin};
  if (rank_count) {
    const auto tasks_per_node =
        ceil_div<Index>(get_slurm_count("SLURM_NTASKS"), get_slurm_count("SLURM_JOB_NUM_NODES"));
    prefix.push_back(fmt::format("--ntasks={}", *rank_count));
    prefix.push_back(fmt::format("--nodes={}", ceil_div<Index>(*rank_count, tasks_per_node)));
  }
  // From Slurm 22.05, srun may not inherit the allocation's --cpus-per-task.
  if (const auto cpu_count = get_environment_number<int>("SLURM_CPUS_PER_TASK")) {
    prefix.push_back(fmt::format("--cpus-per-task={}", *cpu_count));
  }
  // The step of an interactive shell holds the allocation's resources.
  if (std::getenv("SLURM_PTY_PORT") != nullptr) prefix.emplace_back("--overlap");
  prefix.insert(prefix.end(), {"--export=ALL", "--kill-on-bad-exit", "--cpu-bind=none"});
  return prefix;
}

}  // namespace

Hostfile::Hostfile(const std::filesystem::path& path)
    : text_(normalize_hostfile(read_text_file(path))), copy_(memfd_create("hostfile", 0)) {
  require(!text_.empty(), "hostfile {} lists no hosts; write lines such as `gpu-1 slots=8`", path.string());
  if (write(copy_.get(), text_.data(), text_.size()) != std::ssize(text_)) {
    fail("cannot copy hostfile {}: {}", path.string(), std::strerror(errno));
  }
}

std::string Hostfile::get_path() const { return fmt::format("/proc/self/fd/{}", copy_.get()); }

std::vector<std::string> make_hostfile_command(const Hostfile& hostfile, std::optional<int> rank_count,
                                               const std::vector<std::string>& command) {
  std::vector<std::string> result = make_mpirun_prefix(rank_count);
  result.insert(result.end(), {"--hostfile", hostfile.get_path()});
  // Other hosts get only the named variables. Values, such as HF_TOKEN's, stay off the command line.
  for (const std::string& name : get_environment_names()) {
    if (is_forwarded_variable(name)) result.insert(result.end(), {"-x", name});
  }
  result.append_range(escape_separators(command));
  return result;
}

bool is_in_slurm_allocation() { return !get_environment_variable("SLURM_JOB_ID").empty(); }

void check_slurm_gpu_binding() {
  // From Slurm 23.11, the request is in SLURM_TRES_PER_TASK, as in "cpu=4,gres/gpu=1".
  require(get_environment_variable("SLURM_GPUS_PER_TASK").empty() &&
              !get_environment_variable("SLURM_TRES_PER_TASK").contains("gpu"),
          "--gpus-per-task hides the other ranks' GPUs from NCCL; request --gpus-per-node from Slurm instead");
}

std::vector<std::string> make_slurm_command(std::optional<int> rank_count, const std::vector<std::string>& command) {
  const std::string plugin = get_environment_variable("SLURM_MPI_TYPE", "none");
  // mpirun reads the allocation itself.
  std::vector<std::string> result =
      plugin == "none" ? make_mpirun_prefix(rank_count) : make_srun_prefix(plugin, rank_count);
  if (plugin == "none" && rank_count) result.emplace_back("--oversubscribe");
  result.append_range(escape_separators(command));
  return result;
}

}  // namespace rankwise
