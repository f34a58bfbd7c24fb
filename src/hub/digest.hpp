#pragma once

#include <filesystem>
#include <string_view>

namespace rankwise {

/// Returns false if `etag` has the form of a SHA-1 or SHA-256 digest, and is the digest neither of the file's content
/// (as for a Git LFS file) nor of its Git blob object. An ETag of another form cannot be verified, and is accepted.
bool matches_etag(const std::filesystem::path& file, std::string_view etag);

}  // namespace rankwise
