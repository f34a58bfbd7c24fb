#pragma once

#include <string>
#include <string_view>

namespace rankwise {

/// Makes untrusted text safe to print on a terminal. Replaces C0 controls other than newline and tab, DEL, C1 controls
/// and bytes outside a UTF-8 sequence with `\xNN`. All other text is unchanged.
std::string escape_control_characters(std::string_view text);

}  // namespace rankwise
