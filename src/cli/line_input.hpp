#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace rankwise {

/// Returns true if the extension is .jsonl or .ndjson, in any case.
bool is_jsonl_path(const std::filesystem::path& path);

/// Calls `read_line` for each line of a text file that is not blank. Its errors get the path and the line number,
/// and are passed to `on_error` if it is set.
void for_each_line(const std::filesystem::path& path, const std::function<void(std::string_view)>& read_line,
                   const std::function<void(std::string)>& on_error = {});

/// Returns each row's non-empty "text" in a JSONL file, or else the whole file.
std::vector<std::string> read_documents(const std::filesystem::path& path);
/// Returns those documents as one text, with a blank line between them.
std::string read_joined_documents(const std::filesystem::path& path);

}  // namespace rankwise
