#include "core/terminal.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <iterator>

namespace rankwise {
namespace {

/// Returns the byte count of the printable character that starts `text`, or 0 if its first byte must be escaped.
std::size_t get_printable_length(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  if (lead < 0x80) return (lead >= ' ' && lead != 0x7F) || lead == '\n' || lead == '\t' ? 1 : 0;
  const auto length = static_cast<std::size_t>(std::countl_one(lead));
  const auto is_continuation = [](unsigned char byte) { return std::countl_one(byte) == 1; };
  if (lead < 0xC2 || lead > 0xF4 || text.size() < length) return 0;
  if (!std::ranges::all_of(text.substr(1, length - 1), is_continuation)) return 0;
  const bool is_c1_control = lead == 0xC2 && static_cast<unsigned char>(text[1]) < 0xA0;
  return is_c1_control ? 0 : length;
}

}  // namespace

std::string escape_control_characters(std::string_view text) {
  std::string escaped;
  escaped.reserve(text.size());
  while (!text.empty()) {
    const std::size_t length = get_printable_length(text);
    escaped += text.substr(0, length);
    if (length == 0) fmt::format_to(std::back_inserter(escaped), "\\x{:02x}", static_cast<unsigned char>(text.front()));
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return escaped;
}

}  // namespace rankwise
