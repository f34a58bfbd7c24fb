#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

#include "core/files.hpp"
#include "core/json.hpp"

namespace rankwise {

/// The results of `generate --resume`: JSON lines that are appended as they finish, so that they outlive an
/// interruption.
class ResumeFile {
 public:
  /// Opens or creates the file, and locks it. `ids` has the id of each result of the job, or null. Throws, leaving the
  /// file unchanged, unless its lines are the first of those results. Removes an incomplete last line.
  ResumeFile(std::filesystem::path path, const std::vector<Json>& ids);

  /// Returns the number of results from earlier runs.
  Index get_result_count() const { return result_count_; }
  void append(std::string_view text);

 private:
  std::filesystem::path path_;
  FileHandle file_;
  Index result_count_ = 0;
};

}  // namespace rankwise
