#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

namespace rankwise {

/// The PMIx server through which the MPI ranks of one host find each other. It replaces mpirun, which listens on every
/// interface; this server listens on loopback only. A process creates at most one.
class PmixServer {
 public:
  /// The server and the ranks keep their files in `session_directory`.
  PmixServer(int rank_count, const std::filesystem::path& session_directory);
  PmixServer(const PmixServer&) = delete;
  PmixServer& operator=(const PmixServer&) = delete;
  ~PmixServer();

  /// Allows `rank` to connect, and returns the NAME=VALUE entries that its process needs to do so.
  std::vector<std::string> register_rank(int rank) const;

 private:
  struct Library;
  void register_job(int rank_count, const std::string& session_directory) const;

  std::unique_ptr<Library> library_;
  std::string namespace_;
};

}  // namespace rankwise
