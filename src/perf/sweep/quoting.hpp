#pragma once

// Escapes untrusted text, such as paths and error messages, for each output format.

#include <string>
#include <string_view>

#include "core/range.hpp"
#include "perf/sweep/command_line.hpp"

namespace rankwise::perf {

/// Returns one line of valid UTF-8: tabs and line breaks become spaces; other control characters and invalid bytes
/// become U+FFFD.
std::string make_printable(std::string_view text);

/// Escapes `text` for the content or a quoted attribute of an HTML or SVG element.
std::string escape_markup(std::string_view text);
/// Returns a quoted CSV cell that spreadsheets do not interpret as a formula.
std::string quote_csv_cell(std::string_view text);
/// Returns a line that a POSIX shell splits into `arguments`.
std::string quote_shell_command(const CommandLine& arguments);

}  // namespace rankwise::perf
