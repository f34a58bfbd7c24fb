#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "core/json.hpp"

namespace rankwise::perf {

/// A directory that persists an unfinished sweep's measurements, so that the sweep can resume.
class Journal {
 public:
  /// Creates a journal, or resumes an existing one. Throws if that has different `settings`.
  Journal(std::filesystem::path directory, const Json& settings);
  Journal(const Journal&) = delete;
  Journal& operator=(const Journal&) = delete;
  /// Removes the directory if it has no entries.
  ~Journal();

  const std::filesystem::path& get_directory() const { return directory_; }
  std::optional<Json> find_entry(const std::string& key) const;
  void add_entry(const std::string& key, const Json& entry);
  /// Removes the directory. Call it after the results are committed.
  void discard() const { std::filesystem::remove_all(directory_); }

 private:
  void save() const;

  std::filesystem::path directory_;
  Json settings_;
  Json entries_ = Json::object();
};

}  // namespace rankwise::perf
