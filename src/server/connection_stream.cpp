#include "server/connection_stream.hpp"

#include <poll.h>

#include <algorithm>
#include <ranges>
#include <utility>

namespace rankwise::server {
namespace {

constexpr std::size_t kMaxHeaderBytes = 64 << 10;
/// Each byte extends the request's deadline by this much, so a sender must average 10 kB/s.
constexpr std::chrono::microseconds kTimePerByte{100};
constexpr int kStopPollMilliseconds = 100;

}  // namespace

void ConnectionStream::restore_raw_headers(httplib::Request& request) {
  is_reading_headers_ = false;
  const std::string header_bytes = std::exchange(header_bytes_, {});
  for (const auto line_range : std::views::split(header_bytes, std::string_view("\r\n"))) {
    const std::string_view line(line_range);
    const std::string name(line.substr(0, line.find(':')));
    const auto has_name = [&](const char* expected) { return httplib::detail::case_ignore::equal(name, expected); };
    if (name.size() == line.size() || !(has_name("Authorization") || has_name("Host"))) continue;
    request.headers.erase(name);
    request.headers.emplace(name, httplib::detail::trim_copy(std::string(line.substr(name.size() + 1))));
  }
}

ssize_t ConnectionStream::read(char* data, std::size_t size) {
  has_failed_ = has_failed_ || header_bytes_.size() > kMaxHeaderBytes || !wait_for_input();
  if (has_failed_) return -1;
  const ssize_t byte_count = stream_.read(data, size);
  if (byte_count <= 0) return byte_count;
  deadline_ = std::min(deadline_ + byte_count * kTimePerByte, std::chrono::steady_clock::now() + kIoTimeout);
  if (is_reading_headers_) header_bytes_.append(data, byte_count);
  return byte_count;
}

bool ConnectionStream::wait_for_input() const {
  pollfd descriptor{.fd = socket(), .events = POLLIN};
  while (!is_stopping_ && std::chrono::steady_clock::now() < deadline_) {
    if (stream_.is_readable() || poll(&descriptor, 1, kStopPollMilliseconds) > 0) return true;
  }
  return false;
}

}  // namespace rankwise::server
