#include "core/terminal.hpp"

#include <catch2/catch_test_macros.hpp>

namespace rankwise {
namespace {

TEST_CASE("control characters are escaped, and all other text is unchanged") {
  CHECK(escape_control_characters("a\tb\n\\ é Û 好 😀 \u00A0") == "a\tb\n\\ é Û 好 😀 \u00A0");
  CHECK(escape_control_characters("\x1B]0;title\a\r\x7F") == R"(\x1b]0;title\x07\x0d\x7f)");
  CHECK(escape_control_characters(std::string(1, '\0')) == R"(\x00)");
  CHECK(escape_control_characters("\u009BJ") == R"(\xc2\x9bJ)");
  CHECK(escape_control_characters("\x9BJ \xE5\x1B[J \xF0\x9F") == R"(\x9bJ \xe5\x1b[J \xf0\x9f)");
}

}  // namespace
}  // namespace rankwise
