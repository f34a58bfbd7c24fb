#include "loader/checksum.hpp"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <charconv>

#include "core/error.hpp"

namespace rankwise {

Checksum compute_checksum(std::span<const std::byte> bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

Checksum combine_checksums(Checksum first, Checksum second) {
  return XXH3_64bits_withSeed(&second, sizeof second, first);
}

std::string to_hex(Checksum checksum) { return fmt::format("{:016x}", checksum); }

Checksum parse_checksum(std::string_view digits) {
  Checksum checksum = 0;
  std::from_chars(digits.begin(), digits.end(), checksum, 16);
  require(to_hex(checksum) == digits, "{:?} is not a checksum", digits);
  return checksum;
}

}  // namespace rankwise
