#pragma once

#include <string_view>

namespace rankwise {

// Names from the user and the hub become paths in the cache, so each is validated first.

inline constexpr std::size_t kSha1DigitCount = 40;
inline constexpr std::size_t kSha256DigitCount = 64;

/// Returns true for a SHA-1 or SHA-256 digest, which is also the form of a commit.
inline bool is_hex_digest(std::string_view name) {
  return (name.size() == kSha1DigitCount || name.size() == kSha256DigitCount) &&
         name.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

/// Returns true for letters, digits and `_`, with `-` and `.` allowed after the first character.
inline bool is_safe_name(std::string_view name) {
  constexpr std::string_view kAllowedCharacters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.";
  return !name.empty() && name.front() != '-' && name.front() != '.' &&
         name.find_first_not_of(kAllowedCharacters) == std::string_view::npos;
}

/// Returns true for `name` or `owner/name`. `--` is excluded, because the cache encodes the slash that way.
inline bool is_hub_id(std::string_view id) {
  const std::size_t slash = id.find('/');
  return is_safe_name(id.substr(0, slash)) && is_safe_name(id.substr(slash + 1)) && !id.contains("--");
}

}  // namespace rankwise
