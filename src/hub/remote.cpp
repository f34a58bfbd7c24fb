#include "hub/remote.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <thread>
#include <utility>

#include "core/error.hpp"
#include "core/files.hpp"
#include "core/json.hpp"
#include "core/log.hpp"
#include "hub/names.hpp"

namespace rankwise {
namespace {

constexpr int kMaxRedirects = 10;
constexpr int kMaxRetries = 3;
constexpr std::chrono::milliseconds kInitialBackoff{250};
constexpr std::chrono::minutes kMaxRequestedDelay{10};  // The hub's rate limit window is 5 minutes.

std::string percent_encode(std::string_view text, std::string_view unreserved) {
  std::string escaped;
  for (const char character : text) {
    const auto byte = static_cast<unsigned char>(character);
    const bool is_unreserved = (byte < 0x80 && std::isalnum(byte) != 0) || unreserved.contains(character);
    escaped += is_unreserved ? std::string{character} : fmt::format("%{:02X}", byte);
  }
  return escaped;
}

bool is_transient(const HttpResponse& response) {
  return !response.transport_error.empty() || response.status == 408 || response.status == 429 ||
         response.status >= 500;
}

/// Returns the delay that the server requests: Retry-After, or for HTTP 429 the reset time `t` of a header such as
/// `RateLimit: "resolvers";r=0;t=55`.
std::chrono::seconds get_requested_delay(const HttpResponse& response) {
  std::string rate_limit = response.status == 429 ? response.get_header("ratelimit") : "";
  std::erase(rate_limit, ' ');
  int reset_seconds = 0;
  if (const std::size_t offset = rate_limit.find(";t="); offset != std::string::npos) {
    const std::string_view digits = std::string_view(rate_limit).substr(offset + 3);
    std::from_chars(digits.begin(), digits.end(), reset_seconds);
  }
  return std::max(response.retry_after, std::chrono::seconds(reset_seconds));
}

/// Returns false if the request should not be retried. Otherwise sleeps for the requested delay, or for an exponential
/// backoff if that is longer.
bool wait_for_retry(const HttpResponse& response, int& failure_count) {
  const std::chrono::seconds delay = get_requested_delay(response);
  if (!is_transient(response) || failure_count == kMaxRetries || delay > kMaxRequestedDelay) return false;
  if (delay.count() > 0) {
    log_info(fmt::format("The hub answered HTTP {}; retrying in {} s", response.status, delay.count()));
  }
  std::this_thread::sleep_for(std::max<std::chrono::milliseconds>(delay, kInitialBackoff * (1 << failure_count++)));
  return true;
}

bool is_entry_not_found(const HttpResponse& response) {
  return response.status == 404 && response.get_header("x-error-code") == "EntryNotFound";
}

/// A large file is served by another host, and the hub returns its metadata in `x-linked-` headers.
std::string get_linked_header(const HttpResponse& response, const std::string& linked, const std::string& fallback) {
  return response.get_header(response.headers.contains(linked) ? linked : fallback);
}

}  // namespace

RemoteRepository::RemoteRepository(const HubSettings& settings, std::string model)
    : endpoint_(settings.endpoint),
      model_(std::move(model)),
      sends_token_(settings.sends_token),
      token_(sends_token_ ? read_hub_token() : ""),
      client_(settings.stall_timeout, settings.certificates) {}

std::expected<RemoteFile, Absence> RemoteRepository::find_file(const std::string& revision, const std::string& name) {
  const HttpRequest request{.url = get_file_url(revision, name)};
  HttpResponse response = follow_redirects(request);
  for (int failure_count = 0; wait_for_retry(response, failure_count);) response = follow_redirects(request);
  if (is_entry_not_found(response)) return std::unexpected(Absence::confirmed);
  if (response.status == 404 && response.get_header("x-error-code").empty()) {
    return std::unexpected(Absence::unconfirmed);
  }
  if (is_transient(response) || response.status >= 400) throw_request_error(response, revision, name);

  RemoteFile file{name, response.get_header("x-repo-commit"), get_linked_header(response, "x-linked-etag", "etag"), -1};
  if (file.etag.starts_with("W/")) file.etag.erase(0, 2);
  std::erase(file.etag, '"');
  const std::string size = get_linked_header(response, "x-linked-size", "content-length");
  std::from_chars(size.data(), size.data() + size.size(), file.size);
  require(is_hex_digest(file.commit) && is_safe_name(file.etag) && file.size >= 0,
          "{} gave no valid commit, ETag and size for {}, as a Hugging Face hub does; check HF_ENDPOINT and any proxy",
          endpoint_, name);
  return file;
}

std::expected<std::vector<std::string>, Absence> RemoteRepository::list_files(const std::string& commit,
                                                                              const std::string& directory) {
  constexpr std::size_t kMaxListingBytes = 16 << 20;
  std::string body;
  HttpRequest request{.url = fmt::format("{}/api/models/{}/tree/{}", endpoint_, model_, commit)};
  if (!directory.empty()) request.url += "/" + directory;
  request.on_body = [&](long /*status*/, std::string_view bytes) {
    body += bytes;
    require(body.size() <= kMaxListingBytes, "{} returned more than {} bytes; check HF_ENDPOINT", request.url,
            kMaxListingBytes);
  };
  HttpResponse response = follow_redirects(request);
  for (int failure_count = 0; wait_for_retry(response, failure_count);) {
    body.clear();
    response = follow_redirects(request);
  }
  if (is_transient(response)) throw_request_error(response, commit, directory);
  if (is_entry_not_found(response)) return std::unexpected(Absence::confirmed);
  const Json entries = Json::parse(body, nullptr, false);
  const bool has_next_page = response.get_header("link").contains("next");
  if (!entries.is_array() || has_next_page) return std::unexpected(Absence::unconfirmed);

  std::vector<std::string> names;
  for (const Json& entry : entries) {
    if (!entry.contains("path") || !entry["path"].is_string()) continue;
    const std::filesystem::path path = entry["path"].get<std::string>();
    require(is_safe_relative_path(path) && path.parent_path() == directory,
            "{} lists {:?}, which is outside that directory; check HF_ENDPOINT", request.url, path.string());
    if (entry.value("type", Json()) == "file") names.push_back(path);
  }
  return names;
}

void RemoteRepository::download(const RemoteFile& file, Index offset, const Writer& write) {
  for (int failure_count = 0; offset < file.size;) {
    std::optional<Index> position;
    HttpRequest request{.url = get_file_url(file.commit, file.name)};
    if (offset > 0) request.headers.push_back(fmt::format("Range: bytes={}-", offset));
    request.on_body = [&](long status, std::string_view bytes) {
      const Index start = position.value_or(status == 206 ? offset : 0);
      position = start + std::ssize(bytes);
      require(*position <= file.size, "{} sent more than the {} bytes that it announced for {}; try again later",
              endpoint_, file.size, file.name);
      write(start, bytes);
    };
    HttpResponse response = follow_redirects(request);
    if (response.is_ok()) response.transport_error = "the transfer ended early";
    if (position && *position > offset) {
      offset = *position;
      failure_count = 0;
    } else if (!wait_for_retry(response, failure_count)) {
      throw_request_error(response, file.commit, file.name);
    }
  }
}

std::string RemoteRepository::get_file_url(const std::string& revision, const std::string& name) const {
  return fmt::format("{}/{}/resolve/{}/{}", endpoint_, model_, percent_encode(revision, "-._"),
                     percent_encode(name, "-._/"));
}

/// The result has the hub's `x-` headers from every hop. The token is sent only to URLs under the endpoint.
HttpResponse RemoteRepository::follow_redirects(HttpRequest request) {
  std::map<std::string, std::string> hub_headers;
  for (int hop = 0; hop < kMaxRedirects; ++hop) {
    HttpRequest signed_request = request;
    if (!token_.empty() && request.url.starts_with(endpoint_ + "/")) {
      signed_request.headers.push_back("Authorization: Bearer " + token_);
    }
    HttpResponse response = client_.send(signed_request);
    response.headers.merge(hub_headers);
    const bool has_metadata = !request.on_body && response.headers.contains("x-linked-size");
    if (response.redirect.empty() || has_metadata) return response;
    require(response.redirect.starts_with("https://") || response.redirect.starts_with("http://"),
            "{} redirects to something other than HTTP; check HF_ENDPOINT", endpoint_);
    request.url = response.redirect;
    hub_headers = std::move(response.headers);
    std::erase_if(hub_headers, [](const auto& header) { return !header.first.starts_with("x-"); });
  }
  fail("{} exceeded the redirect limit; check HF_ENDPOINT and any proxy", endpoint_);
}

void RemoteRepository::throw_request_error(const HttpResponse& response, const std::string& revision,
                                           const std::string& name) const {
  const std::string code = response.get_header("x-error-code");
  const std::string cause =
      response.transport_error.empty() ? fmt::format("HTTP {}", response.status) : response.transport_error;
  const char* credentials =
      token_.empty() ? "set HF_TOKEN to an access token" : "check that your token (HF_TOKEN) is valid and may read it";
  if (!sends_token_) credentials = "unset HF_HUB_DISABLE_IMPLICIT_TOKEN, so that HF_TOKEN is sent";
  const std::chrono::seconds delay = get_requested_delay(response);
  require(
      !is_transient(response),
      "cannot fetch {} of {} from {}: {}; try again{}, which resumes, or run `rankwise download {}` where the hub can "
      "be reached",
      name, model_, endpoint_, cause, delay.count() > 0 ? fmt::format(" in {} s", delay.count()) : "", model_);
  require(code != "GatedRepo", "{} is gated; accept its terms at {}/{}, and {}", model_, endpoint_, model_,
          credentials);
  require(code != "RevisionNotFound", "{} has no revision {}; name a branch, tag or commit with --revision", model_,
          revision);
  fail("{} is not a directory, and {} has no such model ({} for {}); check the name, or if it is private, {}", model_,
       endpoint_, cause, name, credentials);
}

}  // namespace rankwise
