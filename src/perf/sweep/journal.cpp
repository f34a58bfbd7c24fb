#include "perf/sweep/journal.hpp"

#include "core/error.hpp"
#include "core/files.hpp"

namespace rankwise::perf {
namespace {

namespace fs = std::filesystem;

constexpr int kJournalVersion = 1;
constexpr std::string_view kJournalName = "sweep.json";

}  // namespace

Journal::Journal(fs::path directory, const Json& settings) : directory_(std::move(directory)), settings_(settings) {
  if (!fs::exists(fs::symlink_status(directory_)) || fs::is_empty(directory_)) {
    fs::create_directory(directory_);
    save();
    return;
  }
  const std::string name = directory_.string();
  require(fs::is_regular_file(directory_ / kJournalName),
          "{} exists and is not an unfinished sweep; move it, or choose another output directory", name);
  const Json saved = read_json(directory_ / kJournalName);
  require(saved.value("version", Json()) == kJournalVersion && saved.contains("settings") && saved.contains("entries"),
          "{} is from another version of rankwise; remove it to start again", name);
  entries_ = saved["entries"];
  if (entries_.empty()) return;  // The previous run was killed before its first result.
  for (const auto& [key, value] : settings.items()) {
    const std::string saved_value = serialize_sorted_json(saved["settings"].value(key, Json()));
    require(saved_value == serialize_sorted_json(value),
            "{} holds a sweep that differs in its {}: it has {:.200}, not {:.200}; repeat that sweep's command to "
            "resume it, or remove the directory to start again",
            name, key, saved_value, serialize_sorted_json(value));
  }
}

Journal::~Journal() {
  std::error_code ignored;
  if (entries_.empty()) fs::remove_all(directory_, ignored);
}

std::optional<Json> Journal::find_entry(const std::string& key) const {
  if (!entries_.contains(key)) return std::nullopt;
  return std::make_optional<Json>(entries_.at(key));
}

void Journal::add_entry(const std::string& key, const Json& entry) {
  entries_[key] = entry;
  save();
}

void Journal::save() const {
  write_text(directory_ / kJournalName,
             serialize_json({{"version", kJournalVersion}, {"settings", settings_}, {"entries", entries_}}));
}

}  // namespace rankwise::perf
