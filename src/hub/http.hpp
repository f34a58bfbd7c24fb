#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace rankwise {

struct HttpResponse {
  long status = 0;
  std::string transport_error;                 ///< Empty unless the connection or the transfer failed.
  std::string redirect;                        ///< The absolute URL of a redirect, or empty.
  std::chrono::seconds retry_after{};          ///< From the Retry-After header, or zero.
  std::map<std::string, std::string> headers;  ///< Keyed by lower-case name.

  bool is_ok() const { return transport_error.empty() && status / 100 == 2; }
  /// Returns an empty string if the header is absent.
  std::string get_header(const std::string& name) const {
    const auto found = headers.find(name);
    return found == headers.end() ? "" : found->second;
  }
};

struct HttpRequest {
  std::string url;
  std::vector<std::string> headers;
  /// Receives a successful response's body in chunks. If it is null, the method is HEAD.
  std::function<void(long status, std::string_view bytes)> on_body;
};

/// An HTTP client with persistent connections. It does not follow redirects.
class HttpClient {
 public:
  /// `certificates` is the path of a CA bundle, or empty for the system's.
  HttpClient(std::chrono::seconds stall_timeout, const std::string& certificates);

  HttpResponse send(const HttpRequest& request);

 private:
  std::unique_ptr<void, void (*)(void*)> handle_;
};

}  // namespace rankwise
