#pragma once

// The mpirun and srun commands that start ranks on several hosts. Ranks stay unbound, and divide the cores themselves.

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "core/child_process.hpp"

namespace rankwise {

/// A user's hostfile, normalized for mpirun, which misreads a byte-order mark, CRLF, a comment on the last line, and a
/// comma in the path.
class Hostfile {
 public:
  explicit Hostfile(const std::filesystem::path& path);

  const std::string& get_text() const { return text_; }
  /// The normalized copy is in memory. This path is valid in this process and in those that it executes.
  std::string get_path() const;

 private:
  std::string text_;
  FileDescriptor copy_;
};

/// Returns the command that runs `command` on the hosts of `hostfile`: by default, as one rank for each slot.
std::vector<std::string> make_hostfile_command(const Hostfile& hostfile, std::optional<int> rank_count,
                                               const std::vector<std::string>& command);

bool is_in_slurm_allocation();
/// Throws if the allocation binds GPUs to tasks, which hides the other ranks' GPUs from NCCL.
void check_slurm_gpu_binding();
/// Returns the command that runs `command` in this Slurm allocation: by default, as one rank for each task. Fewer ranks
/// fill one node before the next. It uses srun if SLURM_MPI_TYPE names a plugin, and mpirun otherwise.
std::vector<std::string> make_slurm_command(std::optional<int> rank_count, const std::vector<std::string>& command);

}  // namespace rankwise
