#include "cli/line_input.hpp"

#include <fmt/ranges.h>
#include <strings.h>

#include <ranges>

#include "core/error.hpp"
#include "core/files.hpp"
#include "generation/json_fields.hpp"

namespace rankwise {

bool is_jsonl_path(const std::filesystem::path& path) {
  const std::string extension = path.extension();
  return strcasecmp(extension.c_str(), ".jsonl") == 0 || strcasecmp(extension.c_str(), ".ndjson") == 0;
}

void for_each_line(const std::filesystem::path& path, const std::function<void(std::string_view)>& read_line,
                   const std::function<void(std::string)>& on_error) {
  const std::string text = read_text_file(path);
  for (const auto [index, characters] : text | std::views::split('\n') | std::views::enumerate) {
    const std::string_view line(characters);
    if (line.find_first_not_of(" \t") == std::string_view::npos) continue;
    try {
      read_line(line);
    } catch (const Error& error) {
      std::string message = fmt::format("{}, line {}: {}", path.string(), index + 1, error.what());
      if (!on_error) throw Error(message);
      on_error(std::move(message));
    }
  }
}

std::vector<std::string> read_documents(const std::filesystem::path& path) {
  if (!is_jsonl_path(path)) return {read_text_file(path)};
  std::vector<std::string> documents;
  for_each_line(path, [&](std::string_view line) {
    const Json text = JsonFields::parse(line, "the row").take_verbatim("text");
    if (!text.is_string()) throw_invalid_field("text", "must be a string");
    if (!text.get_ref<const std::string&>().empty()) documents.push_back(text.get<std::string>());
  });
  return documents;
}

std::string read_joined_documents(const std::filesystem::path& path) {
  return fmt::to_string(fmt::join(read_documents(path), "\n\n"));
}

}  // namespace rankwise
