#include "hub/cache.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <system_error>
#include <utility>

#include "core/error.hpp"
#include "core/json.hpp"
#include "hub/digest.hpp"
#include "hub/names.hpp"

namespace rankwise {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void throw_errno(const fs::path& path) {
  throw fs::filesystem_error("cannot write", path, {errno, std::generic_category()});
}

/// Opens `path` for writing. Creates the file if it is missing, and never truncates it.
FileHandle open_shared(const fs::path& path) {
  fs::create_directories(path.parent_path());
  const int descriptor = open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
  if (descriptor < 0) throw_errno(path);
  return {fdopen(descriptor, "w"), &std::fclose};
}

/// Returns -1 if there is no such file.
Index get_file_size(const fs::path& path) {
  std::error_code missing;
  return static_cast<Index>(fs::file_size(path, missing));
}

}  // namespace

PartialBlob::PartialBlob(fs::path blob_path, Index size)
    : blob_path_(std::move(blob_path)),
      partial_path_(blob_path_.string() + ".incomplete"),
      file_(nullptr, &std::fclose) {
  if (get_file_size(partial_path_) > size) fs::remove(partial_path_);
  file_ = open_shared(partial_path_);
  resume_offset_ = lseek(fileno(file_.get()), 0, SEEK_END);
}

void PartialBlob::write(Index offset, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(fileno(file_.get()), bytes.data(), bytes.size(), offset);
    if (count < 0) throw_errno(partial_path_);
    offset += count;
    bytes.remove_prefix(count);
  }
}

// Where flock is not enforced, a concurrent writer may publish the same partial file at any point in this function.
bool PartialBlob::commit() {
  if (fsync(fileno(file_.get())) != 0 && errno != EINVAL) throw_errno(partial_path_);
  if (std::fclose(file_.release()) != 0) throw_errno(partial_path_);
  try {
    if (!matches_etag(partial_path_, blob_path_.filename().native())) {
      fs::remove(partial_path_);
      return false;
    }
    fs::rename(partial_path_, blob_path_);
  } catch (const std::exception&) {
    if (fs::exists(partial_path_) || !fs::exists(blob_path_)) throw;
  }
  return true;
}

RepositoryCache::RepositoryCache(const fs::path& root, std::string model) {
  if (const std::size_t slash = model.find('/'); slash != std::string::npos) model.replace(slash, 1, "--");
  directory_ = root / ("models--" + model);
  lock_directory_ = root / ".locks" / directory_.filename();
}

std::optional<std::string> RepositoryCache::find_commit(const std::string& revision) const {
  if (is_hex_digest(revision)) return revision;
  std::string commit;
  std::ifstream(directory_ / "refs" / revision) >> commit;
  return is_hex_digest(commit) ? std::optional(commit) : std::nullopt;
}

void RepositoryCache::set_commit(const std::string& revision, const std::string& commit) const {
  if (find_commit(revision) == commit) return;
  const fs::path path = directory_ / "refs" / revision;
  const FileHandle file = open_shared(path);
  // A single in-place write, so that a reader on any host sees a complete commit hash or none.
  if (pwrite(fileno(file.get()), commit.data(), commit.size(), 0) != std::ssize(commit)) throw_errno(path);
  fs::resize_file(path, commit.size());
}

bool RepositoryCache::is_known_absent(const std::string& commit, const std::string& name) const {
  if (fs::exists(directory_ / ".no_exist" / commit / name)) return true;
  const Json tree = Json::parse(std::ifstream(directory_ / "trees" / (commit + ".json")), nullptr, false);
  return tree.contains("files") && tree.value("format_version", Json()) == 1 && !tree["files"].contains(name);
}

void RepositoryCache::mark_absent(const std::string& commit, const std::string& name) const {
  // The marker only saves a request, so errors from a read-only cache are ignored.
  const fs::path path = directory_ / ".no_exist" / commit / name;
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  const std::ofstream mark(path);
}

// Some cluster file systems reject or ignore flock. Concurrent writers then write equal bytes at equal offsets.
FileHandle RepositoryCache::lock_blob(const std::string& etag) const {
  FileHandle lock = open_shared(lock_directory_ / (etag + ".lock"));
  flock(fileno(lock.get()), LOCK_EX);
  return lock;
}

bool RepositoryCache::has_blob(const std::string& etag, Index size) const {
  return get_file_size(get_blob_path(etag)) == size;
}

void RepositoryCache::add_to_snapshot(const std::string& commit, const std::string& name, const std::string& etag,
                                      bool is_new) const {
  const fs::path path = get_snapshot_path(commit) / name;
  fs::path source = get_blob_path(etag);
  fs::create_directories(path.parent_path());
  if (symlink(source.lexically_relative(path.parent_path()).c_str(), path.c_str()) == 0 || fs::exists(path)) return;
  if (!is_new) {
    source += ".copy";
    fs::copy_file(get_blob_path(etag), source, fs::copy_options::overwrite_existing);
  }
  fs::rename(source, path);
}

}  // namespace rankwise
