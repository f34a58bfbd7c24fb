#include "cli/address_file.hpp"

#include <sys/file.h>

#include <regex>

namespace rankwise {
namespace {

/// Returns null unless `path` is a regular file that no other process has locked.
FileHandle try_lock_regular_file(const std::filesystem::path& path) {
  FileHandle file(std::filesystem::is_regular_file(path) ? std::fopen(path.c_str(), "r+e") : nullptr, &std::fclose);
  if (file && flock(fileno(file.get()), LOCK_EX | LOCK_NB) != 0) file.reset();
  return file;
}

}  // namespace

void remove_stale_address_file(const std::filesystem::path& path) {
  constexpr std::uintmax_t kMaxAddressBytes = 512;
  const FileHandle lock = try_lock_regular_file(path);
  if (!lock || std::filesystem::file_size(path) > kMaxAddressBytes) return;
  const std::regex address(R"re((http://\S+:\d+/v1|\{"pid":\d+,"url":"http://\S+:\d+/v1"\})\n)re");
  if (std::regex_match(read_file(path), address)) std::filesystem::remove(std::filesystem::canonical(path));
}

AddressFileLock::AddressFileLock(const std::filesystem::path& path) : file_(try_lock_regular_file(path)) {
  if (file_) path_ = std::filesystem::canonical(path);
}

AddressFileLock::~AddressFileLock() {
  // With --force, another server may have replaced the file.
  std::error_code ignored;
  if (file_ && std::filesystem::equivalent(path_, "/proc/self/fd/" + std::to_string(fileno(file_.get())), ignored)) {
    std::filesystem::remove(path_, ignored);
  }
}

}  // namespace rankwise
