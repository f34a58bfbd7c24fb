#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <random>
#include <utility>

#include "core/file_errors.hpp"
#include "core/files.hpp"
#include "core/signals.hpp"

namespace rankwise {
namespace {

namespace fs = std::filesystem;

constexpr const char* kDescriptorDirectory = "/proc/self/fd";

fs::path make_temporary_path(const fs::path& path) {
  constexpr std::size_t kMaxPrefixLength = 200;  // Keeps the name within NAME_MAX.
  return path.parent_path() /
         fmt::format("{}.{:08x}.partial", path.filename().native().substr(0, kMaxPrefixLength), std::random_device()());
}

/// Returns false if `target` exists.
bool rename_without_replacing(const fs::path& source, const fs::path& target) {
  if (renameat2(AT_FDCWD, source.c_str(), AT_FDCWD, target.c_str(), RENAME_NOREPLACE) == 0) return true;
  // NFS lacks RENAME_NOREPLACE but has hard links. Some FUSE file systems have neither.
  if (link(source.c_str(), target.c_str()) == 0) {
    fs::remove(source);
    return true;
  }
  if (fs::exists(fs::symlink_status(target))) return false;
  fs::rename(source, target);
  return true;
}

}  // namespace

void sync_directory(const fs::path& directory) {
  const FileHandle handle(std::fopen(directory.c_str(), "re"), &std::fclose);
  // A write-only directory cannot be opened, and EINVAL means that the file system cannot sync directories.
  if (handle && fsync(fileno(handle.get())) != 0 && errno != EINVAL) throw_file_error("write", directory);
}

OutputFile::OutputFile(fs::path path, bool overwrite)
    : path_(std::move(path)), overwrite_(overwrite), file_(nullptr, &std::fclose) {
  const fs::file_status status = fs::status(path_);
  require(!fs::is_directory(status), "{} is a directory; specify a file path", path_.string());
  is_stream_ = fs::is_other(status);
  if (is_stream_) {
    file_.reset(std::fopen(path_.c_str(), "wbe"));
    if (!file_) throw_file_error("write", path_);
    return;
  }
  require(overwrite || !fs::exists(fs::symlink_status(path_)), "{} exists; pass --force to overwrite it",
          path_.string());
  path_ = fs::weakly_canonical(fs::absolute(path_));

  // An unnamed file disappears with the process, even after SIGKILL. Naming it later requires /proc.
  const mode_t mode = fs::exists(status) ? static_cast<mode_t>(status.permissions() & fs::perms::all) : DEFFILEMODE;
  int descriptor = -1;
  if (access(kDescriptorDirectory, F_OK) == 0) {
    descriptor = open(path_.parent_path().c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, mode);
  }
  if (descriptor < 0) {
    temporary_ = std::make_unique<ScopedFileRemoval>(make_temporary_path(path_));
    descriptor = open(temporary_->get_path().c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, mode);
  }
  if (descriptor >= 0) file_.reset(fdopen(descriptor, "wb"));
  if (!file_) throw_file_error("write", path_);
}

OutputFile::~OutputFile() = default;

void OutputFile::write(std::span<const std::byte> bytes) {
  if (std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) != bytes.size()) throw_file_error("write", path_);
}

void OutputFile::seek(Index offset) {
  if (fseeko(file_.get(), offset, SEEK_SET) != 0) throw_file_error("write", path_);
}

void OutputFile::commit() {
  if (std::fflush(file_.get()) != 0) throw_file_error("write", path_);
  if (is_stream_) return file_.reset();
  const int descriptor = fileno(file_.get());
  if (fsync(descriptor) != 0 && errno != EINVAL) throw_file_error("write", path_);
  if (!temporary_) {
    temporary_ = std::make_unique<ScopedFileRemoval>(make_temporary_path(path_));
    const std::string unnamed = fmt::format("{}/{}", kDescriptorDirectory, descriptor);
    if (linkat(AT_FDCWD, unnamed.c_str(), AT_FDCWD, temporary_->get_path().c_str(), AT_SYMLINK_FOLLOW) != 0) {
      throw_file_error("write", path_);
    }
  }
  if (std::fclose(file_.release()) != 0) throw_file_error("write", path_);

  const fs::path temporary_path = temporary_->get_path();
  if (overwrite_) {
    fs::rename(temporary_path, path_);
  } else if (!rename_without_replacing(temporary_path, path_)) {
    const fs::path saved_path = fs::path(temporary_path).replace_extension(".new");
    fs::rename(temporary_path, saved_path);
    fail("{} was created during this run and was not overwritten; the output is in {}", path_.string(),
         saved_path.string());
  }
  temporary_.reset();
  sync_directory(path_.parent_path());
}

void write_text(const fs::path& path, std::string_view text) {
  OutputFile file(path, true);
  file.write(text);
  file.commit();
}

}  // namespace rankwise
