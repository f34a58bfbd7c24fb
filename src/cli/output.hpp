#pragma once

#include <optional>
#include <string_view>

#include "cli/arguments.hpp"
#include "core/files.hpp"

namespace rankwise {

/// Writes `text` to standard output and flushes it. Throws on a write error.
void print_and_flush(std::string_view text);

/// Formats the result line of a command that creates or resolves a directory.
std::string format_directory_result(const std::string& directory, const Arguments& arguments);

/// The destination of a command's results: standard output, streamed, or the `-o` file, published by `commit`.
class Output {
 public:
  /// The constructor and `commit` are collective. Only the root rank writes.
  Output(const World& world, const Arguments& arguments);

  void write(std::string_view text);
  void commit();

 private:
  const World& world_;
  std::optional<OutputFile> file_;
};

}  // namespace rankwise
