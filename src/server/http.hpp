#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "server/http_error.hpp"
#include "server/memory_budget.hpp"

namespace rankwise::server {

/// Its functions may be called until the response has been sent.
struct HttpRequest {
  std::string path;
  std::string authorization;
  std::string host;
  /// Reads the body of a POST, and grows the reservation with it. Throws if it is too large or not marked as JSON.
  std::function<std::string(MemoryReservation&)> read_body;
  /// Throws an `HttpError` if the client has disconnected, or the server is stopping.
  std::function<void()> require_connected;
};

struct HttpResponse {
  /// Throws an `HttpError` if the client has disconnected, or has stopped reading.
  using Send = std::function<void(std::string_view)>;

  std::string body;
  std::string content_type = "application/json";
  /// If set, it sends the body in chunks. An exception from it closes the connection.
  std::function<void(const Send&)> stream;
};

/// HTTP/1.1, with a thread for each connection. Its own errors, and those that routes throw, are sent in OpenAI's form.
class HttpServer {
 public:
  using Route = std::function<HttpResponse(const HttpRequest&)>;

  struct Options {
    std::string host;
    int port = 0;               ///< Zero selects a free port.
    Index max_connections = 0;  ///< Further connections wait in the backlog.
    Index max_body_bytes = 0;
    std::vector<std::string> allowed_origins = {};  ///< Browsers may read responses only for pages from these (CORS).
  };

  /// Binds the port, or throws. Clients wait until `start`.
  explicit HttpServer(const Options& options);
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;
  /// Waits for running routes, but not for requests that are still arriving.
  ~HttpServer();

  /// `path` is a regular expression.
  void add_get_route(const std::string& path, const Route& route);
  void add_post_route(const std::string& path, const Route& route);
  void start();

  /// Returns the numeric address that it listens on.
  std::string get_address() const;
  int get_port() const;
  /// Returns the number of responses with each status.
  std::map<int, Index> get_response_counts() const;

 private:
  class Listener;
  std::unique_ptr<Listener> listener_;
};

}  // namespace rankwise::server
