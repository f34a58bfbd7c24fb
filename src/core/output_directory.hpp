#pragma once

#include <filesystem>
#include <functional>
#include <vector>

#include "core/files.hpp"

namespace rankwise {

/// A directory of output files that are published together by `commit`. Until then they are in the staging directory
/// `PATH.rankwise-partial`, which is locked, and which the next writer clears if this process is killed.
class OutputDirectory {
 public:
  /// Receives a path relative to the directory.
  using FilePredicate = std::function<bool(const std::filesystem::path&)>;

  /// Throws if `path` is not empty and `overwrite` is false, or if it holds a file of `source_directory`.
  OutputDirectory(const std::filesystem::path& path, bool overwrite, const std::filesystem::path& source_directory);
  OutputDirectory(const OutputDirectory&) = delete;
  OutputDirectory& operator=(const OutputDirectory&) = delete;
  ~OutputDirectory();

  /// Files written here must already be on disk at `commit`, as those of `OutputFile` are.
  const std::filesystem::path& get_staging_path() const { return staging_path_; }

  /// Publishes the staged files. In an existing directory it replaces files of the same names, deletes the top-level
  /// files that `is_obsolete` selects, and keeps all others. `last_file` is removed first and published last, so that
  /// an interrupted replacement lacks it.
  void commit(const FilePredicate& is_obsolete = {}, const std::filesystem::path& last_file = {});

  /// Throws if `commit` could not publish the files that are staged so far.
  void require_replaceable() const;

 private:
  std::vector<std::filesystem::path> list_staged_files() const;

  std::filesystem::path path_;
  bool overwrite_;
  std::filesystem::path staging_path_;  ///< Empty once committed.
  FileHandle lock_;
};

}  // namespace rankwise
