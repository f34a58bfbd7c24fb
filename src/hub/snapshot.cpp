#include "hub/snapshot.hpp"

#include <algorithm>
#include <utility>

#include "core/error.hpp"
#include "hub/progress.hpp"

namespace rankwise {

Snapshot::Snapshot(HubSettings settings, std::string model, std::string revision, bool progress_bar)
    : settings_(std::move(settings)),
      model_(std::move(model)),
      revision_(std::move(revision)),
      progress_bar_(progress_bar),
      cache_(settings_.cache, model_),
      commit_(cache_.find_commit(revision_).value_or("")) {}

bool Snapshot::is_cached(const std::string& name) const {
  return !commit_.empty() && std::filesystem::exists(get_path() / name);
}

bool Snapshot::needs_request(const std::string& name) const {
  return !settings_.offline && !is_cached(name) && !is_known_absent(name);
}

bool Snapshot::has_file_if_online(const std::string& name) {
  return is_cached(name) || (needs_request(name) && find_optional_file(name));
}

bool Snapshot::fetch(const std::string& name) {
  if (is_cached(name)) return true;
  const auto file = find_remote_file(name);
  if (file) add_file(*file);
  return file.has_value();
}

void Snapshot::fetch_optional(const std::string& name) {
  if (is_cached(name) || is_known_absent(name)) return;
  if (const auto file = find_optional_file(name)) add_file(*file);
}

void Snapshot::fetch_optional_if_online(const std::string& name) {
  if (needs_request(name)) fetch_optional(name);
}

std::vector<std::string> Snapshot::list_siblings(const std::string& name) {
  auto names = get_remote().list_files(commit_, std::filesystem::path(name).parent_path());
  if (!names) {
    if (names.error() == Absence::confirmed) cache_.mark_absent(commit_, name);
    return {};
  }
  std::erase(*names, name);
  return *names;
}

bool Snapshot::is_known_absent(const std::string& name) const {
  return !commit_.empty() && cache_.is_known_absent(commit_, name);
}

RemoteRepository& Snapshot::get_remote() { return remote_ ? *remote_ : remote_.emplace(settings_, model_); }

std::expected<RemoteFile, Absence> Snapshot::find_remote_file(const std::string& name) {
  if (is_known_absent(name)) return std::unexpected(Absence::confirmed);
  require(
      !settings_.offline,
      "{} of {} at revision {} is not in {}, and HF_HUB_OFFLINE is set; run `rankwise download {}` where it is not{}",
      name, model_, revision_, settings_.cache.string(), model_,
      is_cached("config.json") ? fmt::format(", or pass {} to use only the cached files", get_path().string()) : "");
  return get_remote().find_file(commit_.empty() ? revision_ : commit_, name);
}

std::optional<RemoteFile> Snapshot::find_optional_file(const std::string& name) {
  const auto file = find_remote_file(name);
  if (file) return *file;
  if (file.error() == Absence::confirmed || is_absent_from_root_listing(name)) cache_.mark_absent(commit_, name);
  return std::nullopt;
}

bool Snapshot::is_absent_from_root_listing(const std::string& name) try {
  if (name.contains('/')) return false;
  if (!root_listing_) {
    root_listing_.emplace();  // It stays empty if the request fails.
    if (auto names = get_remote().list_files(commit_, "")) root_listing_ = *std::move(names);
  }
  return std::ranges::contains(*root_listing_, "config.json") && !std::ranges::contains(*root_listing_, name);
} catch (const Error&) {
  return false;  // The listing only saves later requests.
}

void Snapshot::add_file(const RemoteFile& file) {
  if (commit_.empty()) commit_ = file.commit;
  const FileHandle lock = cache_.lock_blob(file.etag);
  if (!is_cached(file.name)) {  // The previous holder of the lock may have added it.
    const bool is_new = !cache_.has_blob(file.etag, file.size);
    if (is_new) download_blob(file);
    cache_.add_to_snapshot(commit_, file.name, file.etag, is_new);
  }
  cache_.set_commit(revision_, commit_);
}

void Snapshot::download_blob(const RemoteFile& file) {
  constexpr int kMaxAttempts = 2;  // The first attempt may resume a corrupt partial file.
  for (int attempt = 0; attempt < kMaxAttempts; ++attempt) {
    PartialBlob blob(cache_.get_blob_path(file.etag), file.size);
    TransferProgress progress(fmt::format("Downloading {}/{}", model_, file.name), blob.get_resume_offset(), file.size,
                              progress_bar_);
    get_remote().download(file, blob.get_resume_offset(), [&](Index offset, std::string_view bytes) {
      blob.write(offset, bytes);
      progress.set_position(offset + std::ssize(bytes));
    });
    if (blob.commit()) return;
  }
  fail("{} of {} did not match its hash {} in {} downloads, and was discarded; check HF_ENDPOINT ({}) and any proxy",
       file.name, model_, file.etag, kMaxAttempts, settings_.endpoint);
}

}  // namespace rankwise
