#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <string_view>
#include <unordered_map>

#include "text/unicode.hpp"

namespace rankwise {

/// Byte-level BPE's byte-to-character mapping: printable Latin-1 bytes map to themselves, and others to U+0100 onwards.
class ByteAlphabet {
 public:
  ByteAlphabet() {
    char32_t next_code_point = 0x100;
    for (char32_t byte = 0; byte < characters_.size(); ++byte) {
      const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      characters_[byte] = to_utf8(printable ? byte : next_code_point++);
      bytes_[characters_[byte]] = static_cast<char>(byte);
    }
  }

  std::string encode(std::string_view bytes) const {
    std::string token_text;
    for (const unsigned char byte : bytes) token_text += characters_[byte];
    return token_text;
  }

  /// Returns `token_text` unchanged if it has a character outside the alphabet, as an added token may.
  std::string decode(std::string_view token_text) const {
    std::string bytes;
    for (std::size_t offset = 0; offset < token_text.size();) {
      const auto found = bytes_.find(std::string(get_first_character(token_text.substr(offset))));
      if (found == bytes_.end()) return std::string(token_text);
      bytes += found->second;
      offset += found->first.size();
    }
    return bytes;
  }

 private:
  std::array<std::string, 256> characters_;
  std::unordered_map<std::string, char> bytes_;
};

}  // namespace rankwise
