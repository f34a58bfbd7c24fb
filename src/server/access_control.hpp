#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/range.hpp"

namespace rankwise::server {

/// Returns true for "localhost", its subdomains, and numeric loopback addresses.
bool is_loopback_host(std::string_view host);

/// Returns the lower-case host name in a Host header, without port, brackets or final dot.
std::string parse_host_header(std::string_view header);

/// Throws a 403 `HttpError` unless `header` names a loopback host or one of `allowed_hosts`. This stops a web page from
/// reaching the server by DNS rebinding. Browsers always send the header, so an empty one passes.
void check_host(std::string_view header, const std::vector<std::string>& allowed_hosts);

/// Returns the index in `api_keys` of the bearer token in an Authorization header, or throws a 401 `HttpError`.
Index authenticate(std::string_view header, const std::vector<std::string>& api_keys);

}  // namespace rankwise::server
