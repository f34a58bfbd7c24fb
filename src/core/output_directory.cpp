#include "core/output_directory.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>

#include "core/file_errors.hpp"

namespace rankwise {
namespace {

namespace fs = std::filesystem;

bool is_within(const fs::path& path, const fs::path& directory) {
  return std::ranges::mismatch(directory, path).in1 == directory.end();
}

}  // namespace

OutputDirectory::OutputDirectory(const fs::path& path, bool overwrite, const fs::path& source_directory)
    : path_((fs::weakly_canonical(fs::absolute(path)) / "").parent_path()),
      overwrite_(overwrite),
      staging_path_(path_.string() + ".rankwise-partial"),
      lock_(nullptr, &std::fclose) {
  for (const fs::directory_entry& entry : fs::directory_iterator(source_directory)) {
    const fs::path file = fs::weakly_canonical(entry);
    require(entry.is_directory() || !(is_within(file, path_) || is_within(file, staging_path_)),
            "{} contains the source model; name another directory", path_.string());
  }
  if (mkdir(staging_path_.c_str(), ACCESSPERMS) != 0 && errno != EEXIST) throw_file_error("write", path_);
  const int descriptor = open(staging_path_.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
  require(descriptor >= 0 || (errno != ENOTDIR && errno != ELOOP),
          "the staging path {} is a file or a symbolic link; move it, or name another directory",
          staging_path_.string());
  if (descriptor >= 0) lock_.reset(fdopen(descriptor, "r"));
  if (!lock_) throw_file_error("open", staging_path_);
  require(flock(descriptor, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK,
          "another process is writing {}; wait for it, or name another directory", path_.string());
  for (const fs::path& leftover : fs::directory_iterator(staging_path_)) fs::remove_all(leftover);
  try {
    require_replaceable();
  } catch (...) {
    fs::remove(staging_path_);
    throw;
  }
}

OutputDirectory::~OutputDirectory() {
  std::error_code ignored;
  if (!staging_path_.empty()) fs::remove_all(staging_path_, ignored);
}

void OutputDirectory::commit(const FilePredicate& is_obsolete, const fs::path& last_file) {
  // This succeeds, atomically, only if `path_` is absent or an empty directory.
  if (std::rename(staging_path_.c_str(), path_.c_str()) != 0) {
    require_replaceable();
    std::vector<fs::path> names = list_staged_files();
    std::ranges::partition(names, [&](const fs::path& name) { return name == last_file; });
    // All old files go before any new one arrives, so that the directory never mixes two outputs.
    for (const fs::path& name : names) fs::remove(path_ / name);
    for (const fs::path& file : fs::directory_iterator(path_)) {
      if (is_obsolete && is_obsolete(file.filename())) fs::remove(file);
    }
    std::ranges::reverse(names);
    for (const fs::path& name : names) {
      const fs::path target = path_ / name;
      fs::create_directories(target.parent_path());
      fs::rename(staging_path_ / name, target);
      sync_directory(target.parent_path());
    }
    fs::remove_all(staging_path_);
  }
  staging_path_.clear();
  sync_directory(path_.parent_path());
}

void OutputDirectory::require_replaceable() const {
  const fs::file_status status = fs::symlink_status(path_);
  if (!fs::exists(status)) return;
  require(fs::is_directory(status), "{} is a file; name a directory", path_.string());
  require(overwrite_ || fs::is_empty(path_), "{} exists; pass --force to overwrite it", path_.string());
  for (const fs::directory_entry& staged : fs::recursive_directory_iterator(staging_path_)) {
    const fs::path target = path_ / staged.path().lexically_relative(staging_path_);
    const fs::file_status existing = fs::symlink_status(target);
    require(!fs::exists(existing) || fs::is_directory(existing) == staged.is_directory(),
            "the output needs {} to be a {}; move it, or name another directory", target.string(),
            staged.is_directory() ? "directory" : "file");
  }
}

std::vector<fs::path> OutputDirectory::list_staged_files() const {
  std::vector<fs::path> names;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(staging_path_)) {
    if (!entry.is_directory()) names.push_back(entry.path().lexically_relative(staging_path_));
  }
  return names;
}

}  // namespace rankwise
