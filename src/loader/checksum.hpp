#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace rankwise {

using Checksum = std::uint64_t;

/// Returns the unseeded 64-bit XXH3 hash of `bytes`.
Checksum compute_checksum(std::span<const std::byte> bytes);
inline Checksum compute_checksum(std::string_view text) { return compute_checksum(std::as_bytes(std::span(text))); }
/// Returns the hash of `second`, seeded with `first`.
Checksum combine_checksums(Checksum first, Checksum second);

/// Formats `checksum` as 16 lowercase hexadecimal digits.
std::string to_hex(Checksum checksum);
Checksum parse_checksum(std::string_view digits);

}  // namespace rankwise
