#pragma once

#include <filesystem>

#include "core/child_process.hpp"
#include "core/range.hpp"
#include "core/temporary_directory.hpp"

namespace rankwise {

/// The size of the file that Open MPI maps for each rank's shared-memory messages.
inline constexpr Index kMpiSegmentBytes = 4 << 20;

/// Throws unless `directory` is writable and has `byte_count` bytes free. The message names the cause.
void check_free_space(const std::filesystem::path& directory, Index byte_count);
/// Returns TMPDIR, or /tmp if that is unset.
std::filesystem::path get_temporary_root();

/// A private directory for the shared-memory and session files of a one-host job. It is in /dev/shm, or in TMPDIR if
/// /dev/shm has no space. It is removed with the object, or when this process is killed.
class SessionDirectory {
 public:
  explicit SessionDirectory(int rank_count);
  SessionDirectory(const SessionDirectory&) = delete;
  SessionDirectory& operator=(const SessionDirectory&) = delete;
  ~SessionDirectory();

  const std::filesystem::path& get_path() const { return directory_.get_path(); }

 private:
  TemporaryDirectory directory_;
  /// A helper process removes the directory if this pipe closes before the destructor has written to it.
  Pipe cleanup_pipe_ = make_pipe();
};

}  // namespace rankwise
