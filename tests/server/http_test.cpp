#include "server/http.hpp"

#include <arpa/inet.h>
#include <sys/socket.h>

#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <new>

#include "core/files.hpp"

namespace rankwise::server {
namespace {

using Catch::Matchers::ContainsSubstring;
using Catch::Matchers::EndsWith;

/// Sends a GET to the loopback `port`, and returns all bytes until the server closes the connection.
std::string read_until_closed(int port, std::string_view path) {
  const FileHandle connection(fdopen(socket(AF_INET, SOCK_STREAM, 0), "r"), &std::fclose);
  REQUIRE(connection);
  const int descriptor = fileno(connection.get());
  const timeval timeout{.tv_sec = 15};  // Below the keep-alive timeout, which would also close the connection.
  setsockopt(descriptor, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout));
  const sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  REQUIRE(connect(descriptor, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0);
  const std::string request = fmt::format("GET {} HTTP/1.1\r\nHost: localhost\r\n\r\n", path);
  REQUIRE(send(descriptor, request.data(), request.size(), 0) == std::ssize(request));

  std::string response;
  std::array<char, 1024> buffer{};
  ssize_t byte_count = 0;
  while ((byte_count = recv(descriptor, buffer.data(), buffer.size(), 0)) > 0) {
    response.append(buffer.data(), byte_count);
  }
  REQUIRE(byte_count == 0);
  return response;
}

TEST_CASE("a failed allocation in a stream closes the connection without a final chunk") {
  HttpServer server({.host = "127.0.0.1", .max_connections = 2, .max_body_bytes = 1});
  server.add_get_route("/stream", [](const HttpRequest& /*request*/) {
    return HttpResponse{.stream = [](const HttpResponse::Send& send) {
      send("first");
      throw std::bad_alloc();
    }};
  });
  server.start();
  const std::string response = read_until_closed(server.get_port(), "/stream");
  CHECK_THAT(response, ContainsSubstring("200 OK") && EndsWith("5\r\nfirst\r\n"));
}

TEST_CASE("reservations share their budget, and a failed resize changes nothing") {
  MemoryBudget budget(100);
  const auto try_resize = [](MemoryReservation& reservation, Index byte_count) {
    try {
      reservation.resize(byte_count);
      return Status::ok;
    } catch (const HttpError& error) {
      return error.get_status();
    }
  };
  MemoryReservation first(budget);
  {
    MemoryReservation second(budget);
    CHECK(try_resize(second, 60) == Status::ok);
    CHECK(try_resize(first, 40) == Status::ok);
    CHECK(try_resize(first, 41) == Status::unavailable);
    CHECK(try_resize(first, 101) == Status::bad_request);
    CHECK(budget.get_reserved_bytes() == 100);
  }
  CHECK(budget.get_reserved_bytes() == 40);
  CHECK(try_resize(first, 100) == Status::ok);
}

}  // namespace
}  // namespace rankwise::server
