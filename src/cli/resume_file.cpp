#include "cli/resume_file.hpp"

#include <sys/file.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "core/error.hpp"

namespace rankwise {
namespace {

bool is_result_line(std::string_view line, const Json& expected_id) try {
  const Json record = parse_json(line);
  return (record.contains("finish_reason") || record.contains("error")) && record.value("id", Json()) == expected_id;
} catch (const Error&) {
  return false;
}

}  // namespace

ResumeFile::ResumeFile(std::filesystem::path path, const std::vector<Json>& ids)
    : path_(std::move(path)), file_(nullptr, &std::fclose) {
  require(!std::filesystem::exists(path_) || std::filesystem::is_regular_file(path_),
          "--resume requires a regular file, but {} is not one", path_.string());
  file_.reset(std::fopen(path_.c_str(), "ae"));
  require(file_ != nullptr, "cannot write {}: {}", path_.string(), std::generic_category().message(errno));
  require(flock(fileno(file_.get()), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK,
          "another process is writing {}; wait for it, or name another file", path_.string());

  const std::string text = read_file(path_);
  std::string_view remaining = text;
  while (!remaining.empty()) {
    const std::size_t length = remaining.find('\n');
    const bool is_complete = length != std::string_view::npos;
    const bool is_valid = result_count_ < std::ssize(ids) && remaining.starts_with('{') &&
                          (!is_complete || is_result_line(remaining.substr(0, length), ids[result_count_]));
    require(is_valid, "cannot resume: line {} of {} is not a result of these prompts; name another file",
            result_count_ + 1, path_.string());
    if (!is_complete) break;
    remaining.remove_prefix(length + 1);
    ++result_count_;
  }
  std::filesystem::resize_file(path_, text.size() - remaining.size());
}

void ResumeFile::append(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), file_.get()) == text.size() && std::fflush(file_.get()) == 0) return;
  fail("cannot write {}: {}", path_.string(), std::generic_category().message(errno));
}

}  // namespace rankwise
