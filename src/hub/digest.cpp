#include "hub/digest.hpp"

#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <array>
#include <memory>

#include "core/error.hpp"
#include "core/files.hpp"
#include "core/shared_library.hpp"
#include "hub/names.hpp"
#include "loader/tensor_store.hpp"

namespace rankwise {
namespace {

/// Loaded on first use, like libcurl.
struct Crypto {
  SharedLibrary library{fmt::format("libcrypto.so.{}", OPENSSL_SHLIB_VERSION)};
  // NOLINTBEGIN(readability-identifier-naming): these are libcrypto's names.
  RANKWISE_IMPORT(library, EVP_MD_CTX_new);
  RANKWISE_IMPORT(library, EVP_MD_CTX_free);
  RANKWISE_IMPORT(library, EVP_DigestInit);
  RANKWISE_IMPORT(library, EVP_DigestUpdate);
  RANKWISE_IMPORT(library, EVP_DigestFinal);
  RANKWISE_IMPORT(library, EVP_sha1);
  RANKWISE_IMPORT(library, EVP_sha256);
  // NOLINTEND(readability-identifier-naming)
};

/// Returns the hexadecimal digest of `prefix` followed by the file's content.
std::string compute_digest(const InputFile& file, bool use_sha256, std::string_view prefix) {
  static const Crypto crypto;
  const auto check = [&](bool succeeded) {
    require(succeeded, "libcrypto failed to hash {}", file.get_path().string());
  };
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context(crypto.EVP_MD_CTX_new(), crypto.EVP_MD_CTX_free);
  check(context && crypto.EVP_DigestInit(context.get(), use_sha256 ? crypto.EVP_sha256() : crypto.EVP_sha1()) == 1);
  check(crypto.EVP_DigestUpdate(context.get(), prefix.data(), prefix.size()) == 1);
  for_each_chunk({{0, 1}, {0, file.size()}}, [&](const Region& chunk, std::span<std::byte> bytes) {
    file.read(chunk.bytes.begin, bytes);
    check(crypto.EVP_DigestUpdate(context.get(), bytes.data(), bytes.size()) == 1);
  });
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned digest_size = 0;
  check(crypto.EVP_DigestFinal(context.get(), digest.data(), &digest_size) == 1);
  return fmt::format("{:02x}", fmt::join(std::span(digest).first(digest_size), ""));
}

}  // namespace

bool matches_etag(const std::filesystem::path& file, std::string_view etag) {
  if (!is_hex_digest(etag)) return true;
  const InputFile input(file);
  const bool use_sha256 = etag.size() == kSha256DigitCount;
  return compute_digest(input, use_sha256, "") == etag ||
         compute_digest(input, use_sha256, fmt::format("blob {}{}", input.size(), '\0')) == etag;
}

}  // namespace rankwise
