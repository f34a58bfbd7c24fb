#include "cli/output.hpp"

#include <cerrno>
#include <cstdio>
#include <system_error>

#include "core/json.hpp"

namespace rankwise {

void print_and_flush(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0) return;
  fail("cannot write to standard output: {}", std::generic_category().message(errno));
}

std::string format_directory_result(const std::string& directory, const Arguments& arguments) {
  return (arguments.json ? serialize_json({{"folder", directory}}) : directory) + "\n";
}

Output::Output(const World& world, const Arguments& arguments) : world_(world) {
  world.run_on_root([&] {
    if (arguments.output) file_.emplace(*arguments.output, arguments.force);
  });
}

void Output::write(std::string_view text) {
  if (file_) {
    file_->write(text);
  } else {
    print_and_flush(text);
  }
}

void Output::commit() {
  world_.run_on_root([&] {
    if (file_) file_->commit();
  });
}

}  // namespace rankwise
