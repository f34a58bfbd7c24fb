#pragma once

// The file that `serve -o` writes. Its server holds a lock on it, so an unlocked one is stale.

#include <filesystem>

#include "core/files.hpp"

namespace rankwise {

/// Removes `path` if it holds only a server's address and no server has it locked.
void remove_stale_address_file(const std::filesystem::path& path);

/// Locks the file that this server has written, and removes it on exit. Does nothing for a device or a pipe.
class AddressFileLock {
 public:
  explicit AddressFileLock(const std::filesystem::path& path);
  AddressFileLock(const AddressFileLock&) = delete;
  AddressFileLock& operator=(const AddressFileLock&) = delete;
  ~AddressFileLock();

 private:
  std::filesystem::path path_;
  FileHandle file_;
};

}  // namespace rankwise
