#include "parallel/session_directory.hpp"

#include <sys/statvfs.h>

#include <cerrno>
#include <cstring>

#include "core/log.hpp"
#include "core/parsing.hpp"

namespace rankwise {
namespace {

std::filesystem::path select_session_root(int rank_count) {
  // Open MPI requires 5% more than a segment's size to be free.
  const Index byte_count = rank_count * kMpiSegmentBytes + kMpiSegmentBytes / 4;
  try {
    check_free_space("/dev/shm", byte_count);
    return "/dev/shm";
  } catch (const Error& shared_memory_error) {
    const std::filesystem::path fallback = get_temporary_root();
    try {
      check_free_space(fallback, byte_count);
    } catch (const Error& fallback_error) {
      fail(
          "cannot create shared memory for {} rank(s): {}, and {}; enlarge /dev/shm (docker run --shm-size), or set "
          "TMPDIR to a directory with free space",
          rank_count, shared_memory_error.what(), fallback_error.what());
    }
    log_warning(fmt::format("{}, so MPI's shared memory is in {}; enlarge /dev/shm (docker run --shm-size)",
                            shared_memory_error.what(), fallback.string()));
    return fallback;
  }
}

}  // namespace

void check_free_space(const std::filesystem::path& directory, Index byte_count) {
  struct statvfs usage{};
  if (access(directory.c_str(), W_OK | X_OK) != 0 || statvfs(directory.c_str(), &usage) != 0) {
    fail("{} is not writable ({})", directory.string(), std::strerror(errno));
  }
  // A file system without a limit reports a total of 0.
  const auto free_bytes = static_cast<Index>(usage.f_bavail * usage.f_frsize);
  require(usage.f_blocks == 0 || free_bytes >= byte_count, "{} is full ({} of space free, {} required)",
          directory.string(), format_bytes(free_bytes), format_bytes(byte_count));
  require(usage.f_files == 0 || usage.f_favail > 0, "{} is full (no free inodes)", directory.string());
}

std::filesystem::path get_temporary_root() { return get_environment_variable("TMPDIR", "/tmp"); }

SessionDirectory::SessionDirectory(int rank_count) : directory_(select_session_root(rank_count)) {
  // The script runs in the background, so that the ranks are this process's only children.
  constexpr const char* kCleanupScript = R"(exec 3<&0; { read -r line <&3 || rm -rf -- "$0"; } &)";
  wait_for_process(
      spawn_process({"/bin/sh", "-c", kCleanupScript, directory_.get_path()}, {.input = cleanup_pipe_.reader.get(),
                                                                               .output = SpawnOptions::kNullDevice,
                                                                               .errors = SpawnOptions::kNullDevice,
                                                                               .parent_death_signal = 0,
                                                                               .creates_process_group = true}));
}

SessionDirectory::~SessionDirectory() { std::ignore = write(cleanup_pipe_.writer.get(), "\n", 1); }

}  // namespace rankwise
