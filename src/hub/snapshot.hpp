#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "hub/cache.hpp"
#include "hub/remote.hpp"
#include "hub/settings.hpp"

namespace rankwise {

/// One commit of a model. Files come from the cache, or else from the hub. Methods throw if neither can tell whether a
/// file exists.
class Snapshot {
 public:
  Snapshot(HubSettings settings, std::string model, std::string revision, bool progress_bar);

  std::filesystem::path get_path() const { return cache_.get_snapshot_path(commit_); }
  bool is_cached(const std::string& name) const;
  /// Returns true if only the hub can tell whether the file exists, and requests are allowed.
  bool needs_request(const std::string& name) const;
  bool has_file(const std::string& name) { return is_cached(name) || find_remote_file(name).has_value(); }
  /// Like `has_file`, and caches an absence that the hub confirms. With HF_HUB_OFFLINE, an uncached file is absent.
  bool has_file_if_online(const std::string& name);

  /// Downloads the file to the snapshot directory. Returns false if the model has no such file.
  bool fetch(const std::string& name);
  /// Like `fetch`, and caches an absence that the hub confirms.
  void fetch_optional(const std::string& name);
  /// Like `fetch_optional`, for a file that many models lack. With HF_HUB_OFFLINE, an uncached one counts as absent.
  void fetch_optional_if_online(const std::string& name);
  /// Lists the other files in the directory of `name`, and caches the absence of `name` if the listing shows it.
  std::vector<std::string> list_siblings(const std::string& name);

 private:
  bool is_known_absent(const std::string& name) const;
  RemoteRepository& get_remote();
  std::expected<RemoteFile, Absence> find_remote_file(const std::string& name);
  /// Like `find_remote_file`, and caches an absence that the hub confirms.
  std::optional<RemoteFile> find_optional_file(const std::string& name);
  /// Confirms a mirror's bare 404, so that later runs need no request.
  bool is_absent_from_root_listing(const std::string& name);
  void add_file(const RemoteFile& file);
  void download_blob(const RemoteFile& file);

  HubSettings settings_;
  std::string model_;
  std::string revision_;
  bool progress_bar_;
  RepositoryCache cache_;
  std::string commit_;  ///< Empty until the cache or the first download resolves `revision_`.
  std::optional<RemoteRepository> remote_;
  std::optional<std::vector<std::string>> root_listing_;
};

}  // namespace rankwise
