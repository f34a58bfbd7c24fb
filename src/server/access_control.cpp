#include "server/access_control.hpp"

#include <arpa/inet.h>

#include <algorithm>
#include <cctype>
#include <optional>
#include <ranges>

#include "server/http_error.hpp"

namespace rankwise::server {
namespace {

std::string to_lower_ascii(std::string_view text) {
  const auto to_lower = [](unsigned char letter) { return static_cast<char>(std::tolower(letter)); };
  return text | std::views::transform(to_lower) | std::ranges::to<std::string>();
}

/// Compares in constant time, so that latency does not reveal `secret`, which is not empty.
bool equals_secret(std::string_view given, std::string_view secret) {
  std::size_t difference = given.size() ^ secret.size();
  for (std::size_t i = 0; i < given.size(); ++i) {
    difference |= static_cast<unsigned char>(given[i] ^ secret[i % secret.size()]);
  }
  return difference == 0;
}

}  // namespace

bool is_loopback_host(std::string_view host) {
  const std::string text(host);
  in_addr ipv4{};
  in6_addr ipv6{};
  if (inet_pton(AF_INET, text.c_str(), &ipv4) == 1) return ntohl(ipv4.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
  if (inet_pton(AF_INET6, text.c_str(), &ipv6) == 1) {
    constexpr int kMappedIpv4Offset = 12;
    return IN6_IS_ADDR_LOOPBACK(&ipv6) ||
           (IN6_IS_ADDR_V4MAPPED(&ipv6) && ipv6.s6_addr[kMappedIpv4Offset] == IN_LOOPBACKNET);
  }
  return host == "localhost" || host.ends_with(".localhost");
}

std::string parse_host_header(std::string_view header) {
  if (header.starts_with('[')) {
    header = header.substr(1, header.find(']') - 1);
  } else if (std::ranges::count(header, ':') == 1) {
    header = header.substr(0, header.find(':'));
  }
  if (header.ends_with('.')) header.remove_suffix(1);
  return to_lower_ascii(header);
}

void check_host(std::string_view header, const std::vector<std::string>& allowed_hosts) {
  const std::string host = parse_host_header(header);
  if (header.empty() || is_loopback_host(host) || std::ranges::contains(allowed_hosts, host, parse_host_header)) return;
  throw HttpError(Status::forbidden,
                  fmt::format("the Host '{:.80}' is not allowed; start the server with --allowed-host for it", host));
}

Index authenticate(std::string_view header, const std::vector<std::string>& api_keys) {
  constexpr std::string_view kScheme = "bearer ";
  std::optional<Index> key_index;
  if (to_lower_ascii(header.substr(0, kScheme.size())) == kScheme) {
    const std::string_view token =
        header.substr(std::min(header.size(), header.find_first_not_of(' ', kScheme.size())));
    for (const auto [index, key] : std::views::enumerate(api_keys)) {
      if (equals_secret(token, key)) key_index = index;
    }
  }
  if (key_index) return *key_index;
  throw HttpError(Status::unauthorized, "the API key is missing or wrong; send 'Authorization: Bearer KEY'", {},
                  "invalid_api_key");
}

}  // namespace rankwise::server
