#pragma once

#include <cerrno>
#include <filesystem>
#include <string_view>
#include <system_error>

#include "core/error.hpp"

namespace rankwise {

/// Throws "cannot VERB PATH: " followed by the description of `errno`.
[[noreturn]] inline void throw_file_error(std::string_view verb, const std::filesystem::path& path) {
  const std::string cause = std::generic_category().message(errno);
  fail("cannot {} {}: {}", verb, path.string(), cause);
}

}  // namespace rankwise
