#pragma once

#include <atomic>
#include <cstddef>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "core/range.hpp"

namespace rankwise {

using FileHandle = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

/// Reads a file or a pipe until end of file.
std::string read_file(const std::filesystem::path& path);

/// Replaces CRLF and CR with LF.
std::string normalize_line_endings(std::string_view text);
std::string_view strip_byte_order_mark(std::string_view text);

/// Reads a file, strips its byte-order mark, and normalizes its line endings.
std::string read_text_file(const std::filesystem::path& path);

/// Throws if `first_bytes`, the start of the file at `path`, identify a Git LFS pointer.
void reject_lfs_pointer(const std::filesystem::path& path, std::string_view first_bytes);

/// Returns true if `path` is a relative file path with no "." or ".." component, so that it cannot escape a directory.
bool is_safe_relative_path(const std::filesystem::path& path);

/// Returns true if both paths resolve to the same location. The files need not exist.
bool is_same_path(const std::filesystem::path& first, const std::filesystem::path& second);

/// A read-only file with thread-safe positional reads.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);

  const std::filesystem::path& get_path() const { return path_; }
  Index size() const;
  /// Reads `target.size()` bytes at `offset`. Throws if the file ends first.
  void read(Index offset, std::span<std::byte> target) const;
  Index get_bytes_read() const { return bytes_read_; }

 private:
  std::filesystem::path path_;
  FileHandle file_;
  mutable std::atomic<Index> bytes_read_ = 0;
};

class ScopedFileRemoval;

/// A file that `commit` publishes atomically. An error or a signal before then leaves no file. Devices and pipes are
/// written directly.
class OutputFile {
 public:
  OutputFile(std::filesystem::path path, bool overwrite);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(std::span<const std::byte> bytes);
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }
  void seek(Index offset);
  /// Flushes the file to disk and gives it its name. Without `overwrite`, if the path was created in the meantime,
  /// keeps both files and throws an error that names them.
  void commit();

 private:
  std::filesystem::path path_;
  bool overwrite_;
  bool is_stream_ = false;
  std::unique_ptr<ScopedFileRemoval> temporary_;  ///< Null while the file has no name.
  FileHandle file_;
};

/// Writes `text` to `path` atomically, replacing any existing file.
void write_text(const std::filesystem::path& path, std::string_view text);

/// Flushes the entries of `directory` to disk, so that a rename survives a power failure.
void sync_directory(const std::filesystem::path& directory);

}  // namespace rankwise
