#include "perf/sweep/cluster_launcher.hpp"

#include "core/child_process.hpp"
#include "core/log.hpp"

namespace rankwise::perf {

ClusterLauncher::ClusterLauncher(const std::optional<std::filesystem::path>& hostfile, bool verbose)
    : verbose_(verbose), hostfile_(hostfile) {
  if (get_kind() == "slurm") check_slurm_gpu_binding();
}

std::string_view ClusterLauncher::get_kind() const {
  if (hostfile_) return "hostfile";
  return is_in_slurm_allocation() ? "slurm" : "local";
}

CommandResult ClusterLauncher::run_ranks(int rank_count, const CommandLine& arguments) const {
  if (get_kind() == "local") return run_locally(arguments + CommandLine{fmt::format("--tp={}", rank_count)});
  const CommandLine command = CommandLine{get_executable_path()} + arguments;
  return run_and_log(hostfile_ ? make_hostfile_command(*hostfile_, rank_count, command)
                               : make_slurm_command(rank_count, command));
}

CommandResult ClusterLauncher::run_locally(const CommandLine& arguments) const {
  return run_and_log(CommandLine{get_executable_path()} + arguments);
}

CommandResult ClusterLauncher::run_and_log(const CommandLine& command) const {
  if (verbose_) log_info(make_printable(quote_shell_command(command)));
  CommandResult result = run_program(command);
  if (verbose_) fmt::print(stderr, "{}", result.errors);
  return result;
}

}  // namespace rankwise::perf
