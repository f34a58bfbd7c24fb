#include "core/files.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <utility>

#include "core/file_errors.hpp"

namespace rankwise {
namespace {

namespace fs = std::filesystem;

FileHandle open_for_reading(const fs::path& path) {
  FileHandle file(std::fopen(path.c_str(), "rbe"), &std::fclose);
  if (file) return file;
  const int open_error = errno;
  require(open_error != ENOENT || !fs::is_symlink(path),
          "{} is a broken symbolic link; copy a hub cache snapshot with `cp -L`, or download it again", path.string());
  errno = open_error;
  throw_file_error("open", path);
}

}  // namespace

std::string read_file(const fs::path& path) {
  const FileHandle file = open_for_reading(path);
  std::string bytes;
  std::array<char, 1 << 16> block{};
  while (std::feof(file.get()) == 0) {
    bytes.append(block.data(), std::fread(block.data(), 1, block.size(), file.get()));
    if (std::ferror(file.get()) != 0) throw_file_error("read", path);
  }
  return bytes;
}

std::string normalize_line_endings(std::string_view text) {
  std::string normalized;
  normalized.reserve(text.size());
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (!text.substr(i).starts_with("\r\n")) normalized += text[i] == '\r' ? '\n' : text[i];
  }
  return normalized;
}

std::string_view strip_byte_order_mark(std::string_view text) {
  constexpr std::string_view kByteOrderMark = "\uFEFF";
  return text.substr(text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0);
}

std::string read_text_file(const fs::path& path) {
  return normalize_line_endings(strip_byte_order_mark(read_file(path)));
}

void reject_lfs_pointer(const fs::path& path, std::string_view first_bytes) {
  require(!first_bytes.starts_with("version "),
          "{} is a Git LFS pointer, not the file itself; run `git lfs pull` in its directory", path.string());
}

bool is_safe_relative_path(const fs::path& path) {
  return path.is_relative() && path.has_filename() && !path.native().contains('\0') &&
         std::ranges::none_of(path, [](const fs::path& part) { return part == ".." || part == "."; });
}

bool is_same_path(const fs::path& first, const fs::path& second) {
  return fs::weakly_canonical(fs::absolute(first)) == fs::weakly_canonical(fs::absolute(second));
}

InputFile::InputFile(fs::path path) : path_(std::move(path)), file_(open_for_reading(path_)) {}

Index InputFile::size() const { return static_cast<Index>(fs::file_size(path_)); }

void InputFile::read(Index offset, std::span<std::byte> target) const {
  bytes_read_ += std::ssize(target);
  while (!target.empty()) {
    const ssize_t count = pread(fileno(file_.get()), target.data(), target.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw_file_error("read", path_);
    if (count == 0) fail("{} is truncated at byte {}; copy or download it again", path_.string(), offset);
    offset += count;
    target = target.subspan(count);
  }
}

}  // namespace rankwise
