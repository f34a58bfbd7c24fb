#pragma once

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <fstream>

#include "core/files.hpp"
#include "support/process.hpp"
#include "support/tiny_model.hpp"

namespace rankwise::testing {

using Catch::Matchers::ContainsSubstring;

/// A Llama model directory with 6 query heads, 3 KV heads and a context length of 1024, and helpers to run commands.
class TinyCli : public TinyModel {
 public:
  TinyCli() : TinyModel("llama/plain") {}

  std::string get_path(const char* name) const { return get_directory() / name; }
  std::string create_file(const char* name, std::string_view contents) const {
    write_file(get_path(name), contents);
    return get_path(name);
  }

  CommandLine make_command(const std::string& name, const CommandLine& arguments) const {
    const bool needs_device = name != "plan" && name != "tokenize" && name != "download";
    return make_rankwise_command({name, get_directory()}) + arguments +
           (needs_device ? CommandLine{"--device", "cpu"} : CommandLine{});
  }

  /// Checks that the command fails with one message, prints no result, and leaves no rank running. Returns its stderr.
  std::string check_fails(const CommandLine& command_line, const std::string& message) const {
    const CommandResult result = run_process(command_line);
    const std::string& errors = result.errors;
    CAPTURE(command_line, errors);
    CHECK((result.status == 1 || result.status == 2));
    CHECK(result.output.empty());
    const std::size_t start = std::min(errors.find("rankwise: error: "), errors.size());
    CHECK_THAT(errors.substr(start, errors.find('\n', start) - start), ContainsSubstring(message));
    CHECK(errors.rfind("rankwise: error: ") == start);
    CHECK_FALSE(is_directory_in_use());
    return errors;
  }

 private:
  /// Returns true if a running process has the model directory on its command line.
  bool is_directory_in_use() const {
    for (const std::filesystem::path& process : std::filesystem::directory_iterator("/proc")) {
      std::string command_line;
      std::getline(std::ifstream(process / "cmdline"), command_line);
      if (command_line.contains(get_directory().native())) return true;
    }
    return false;
  }
};

}  // namespace rankwise::testing
