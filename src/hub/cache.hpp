#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "core/files.hpp"
#include "core/range.hpp"

namespace rankwise {

/// A blob that is being downloaded to `BLOB.incomplete`. The file outlives a failed run, so that the next one resumes.
class PartialBlob {
 public:
  /// The blob's file name is its ETag. The caller holds its lock.
  PartialBlob(std::filesystem::path blob_path, Index size);

  /// Returns the number of bytes that earlier attempts wrote.
  Index get_resume_offset() const { return resume_offset_; }
  void write(Index offset, std::string_view bytes);
  /// Publishes the blob if its content matches its ETag. Otherwise deletes it and returns false.
  bool commit();

 private:
  std::filesystem::path blob_path_;
  std::filesystem::path partial_path_;
  FileHandle file_;
  Index resume_offset_ = 0;
};

/// One model's directory in the Hugging Face cache, in huggingface_hub's layout.
class RepositoryCache {
 public:
  RepositoryCache(const std::filesystem::path& root, std::string model);

  std::filesystem::path get_snapshot_path(const std::string& commit) const { return directory_ / "snapshots" / commit; }
  std::filesystem::path get_blob_path(const std::string& etag) const { return directory_ / "blobs" / etag; }

  std::optional<std::string> find_commit(const std::string& revision) const;
  void set_commit(const std::string& revision, const std::string& commit) const;

  /// Returns true if the file is marked absent, or missing from the file list that `hf download` caches.
  bool is_known_absent(const std::string& commit, const std::string& name) const;
  void mark_absent(const std::string& commit, const std::string& name) const;

  /// Blocks until this process holds the blob's lock. Closing the handle releases it.
  FileHandle lock_blob(const std::string& etag) const;
  bool has_blob(const std::string& etag, Index size) const;
  /// Adds a blob to a snapshot as a symbolic link. Where the file system has none, moves the blob if `is_new`, and
  /// otherwise copies it, since other snapshots may refer to it.
  void add_to_snapshot(const std::string& commit, const std::string& name, const std::string& etag, bool is_new) const;

 private:
  std::filesystem::path directory_;
  std::filesystem::path lock_directory_;
};

}  // namespace rankwise
