#pragma once

#include <httplib.h>

#include <atomic>
#include <chrono>
#include <string>
#include <string_view>

namespace rankwise::server {

/// For a client that neither sends nor receives.
inline constexpr std::chrono::seconds kIoTimeout{30};

/// The socket stream of one request. It adds what cpp-httplib lacks: a deadline for the whole request, reads that end
/// when the server stops, and header values that are not percent-decoded.
class ConnectionStream final : public httplib::Stream {
 public:
  ConnectionStream(httplib::Stream& stream, const std::atomic<bool>& is_stopping)
      : stream_(stream), is_stopping_(is_stopping) {}

  /// Call it once the headers have been read. Replaces the request's Authorization and Host with the values as sent.
  void restore_raw_headers(httplib::Request& request);

  ssize_t read(char* data, std::size_t size) override;

  bool is_readable() const override { return stream_.is_readable(); }
  bool wait_readable() const override { return stream_.wait_readable(); }
  bool wait_writable() const override { return stream_.wait_writable(); }
  bool is_peer_alive() const override { return stream_.is_peer_alive(); }
  ssize_t write(const char* data, std::size_t size) override { return stream_.write(data, size); }
  void get_remote_ip_and_port(std::string& ip, int& port) const override { stream_.get_remote_ip_and_port(ip, port); }
  void get_local_ip_and_port(std::string& ip, int& port) const override { stream_.get_local_ip_and_port(ip, port); }
  socket_t socket() const override { return stream_.socket(); }
  time_t duration() const override { return stream_.duration(); }

  /// Returns true if a read has failed, so that the connection cannot carry another request.
  bool has_failed() const { return has_failed_; }

 private:
  bool wait_for_input() const;

  httplib::Stream& stream_;
  const std::atomic<bool>& is_stopping_;
  std::chrono::steady_clock::time_point deadline_ = std::chrono::steady_clock::now() + kIoTimeout;
  std::string header_bytes_;
  bool is_reading_headers_ = true;
  bool has_failed_ = false;
};

}  // namespace rankwise::server
