#include "server/http.hpp"

#include <sys/socket.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <future>
#include <list>
#include <mutex>
#include <system_error>
#include <thread>

#include "core/log.hpp"
#include "server/connection_stream.hpp"

namespace rankwise::server {
namespace {

/// Longer than common clients keep an idle connection, so that it is not closed as they send on it.
constexpr std::chrono::seconds kKeepAliveTimeout{20};
constexpr std::chrono::milliseconds kThreadPollInterval{10};

/// cpp-httplib's own pool may queue a connection behind busy threads before it has grown to its size.
class ConnectionThreads : public httplib::TaskQueue {
 public:
  explicit ConnectionThreads(Index max_thread_count) : max_thread_count_(max_thread_count) {}

  bool enqueue(std::function<void()> connection) override {
    while (count_running_threads() >= max_thread_count_) std::this_thread::sleep_for(kThreadPollInterval);
    try {
      threads_.splice(threads_.end(), start_thread(std::move(connection)));
      return true;
    } catch (const std::exception&) {
      return false;  // The caller closes the connection.
    }
  }

  void shutdown() override { threads_.clear(); }

 private:
  /// Allocates the list node first, so that nothing can fail once the thread owns the socket.
  static std::list<std::future<void>> start_thread(std::function<void()> connection) {
    std::list<std::future<void>> node(1);
    node.front() = std::async(std::launch::async, std::move(connection));
    return node;
  }

  Index count_running_threads() {
    threads_.remove_if([](const std::future<void>& thread) {
      return thread.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    });
    return std::ssize(threads_);
  }

  Index max_thread_count_;
  std::list<std::future<void>> threads_;
};

void set_error_response(const HttpError& error, httplib::Response& response) {
  response.status = static_cast<int>(error.get_status());
  if (error.get_status() == Status::unavailable) response.set_header("Retry-After", "1");
  if (error.get_status() == Status::unauthorized) response.set_header("WWW-Authenticate", "Bearer");
  response.set_content(serialize_error(error), "application/json");
}

void set_response(HttpResponse source, httplib::Response& response) {
  if (!source.stream) {
    response.set_content(std::move(source.body), source.content_type);
    return;
  }
  response.set_header("Cache-Control", "no-cache");
  response.set_chunked_content_provider(
      source.content_type, [stream = std::move(source.stream)](std::size_t /*offset*/, httplib::DataSink& sink) {
        stream([&sink](std::string_view chunk) {
          if (chunk.empty() || sink.write(chunk.data(), chunk.size())) return;
          throw HttpError(Status::client_closed_request, "the client has disconnected, or has stopped reading");
        });
        sink.done();
        return true;
      });
}

}  // namespace

class HttpServer::Listener : public httplib::Server {
 public:
  explicit Listener(const HttpServer::Options& options)
      : max_body_bytes_(options.max_body_bytes), allowed_origins_(options.allowed_origins) {
    new_task_queue = [count = options.max_connections] { return new ConnectionThreads(count); };
    // The default, SO_REUSEPORT, would share a port with another server instead of failing.
    set_socket_options([](int socket) { httplib::set_socket_opt(socket, SOL_SOCKET, SO_REUSEADDR, 1); });
    set_tcp_nodelay(true).set_payload_max_length(max_body_bytes_);
    set_error_handler([this](const httplib::Request& request, httplib::Response& response) {
      if (response.body.empty()) {
        set_error_response(make_error(static_cast<Status>(response.status), request), response);
      }
    });
    set_keep_alive_timeout(kKeepAliveTimeout).set_read_timeout(kIoTimeout).set_write_timeout(kIoTimeout);
    set_post_routing_handler([this](const httplib::Request& request, httplib::Response& response) {
      if (!allowed_origins_.empty()) response.set_header("Vary", "Origin");
      if (has_allowed_origin(request)) {
        response.set_header("Access-Control-Allow-Origin", request.get_header_value("Origin"));
      }
      const std::scoped_lock lock(mutex_);
      ++response_counts_[response.status];
    });
    Options("/.{0,1024}", std::bind_front(&Listener::answer_preflight, this));

    errno = EADDRNOTAVAIL;  // Name resolution does not set errno.
    const bool is_bound =
        options.port == 0 ? bind_to_any_port(options.host) > 0 : bind_to_port(options.host, options.port);
    const std::string cause = std::generic_category().message(errno);
    require(is_bound, "cannot listen on {}, port {}: {}; choose another --port or --host", options.host, options.port,
            cause);
    httplib::detail::get_local_ip_and_port(svr_sock_, address_, port_);
  }
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;

  ~Listener() override {
    is_stopping_ = true;
    stop();
    if (thread_.joinable()) thread_.join();
  }

  void start() {
    thread_ = std::thread([this] { listen_after_bind(); });
    wait_until_ready();
  }

  void run_route(const Route& route, const httplib::Request& request, httplib::Response& response,
                 const httplib::ContentReader* reader) const {
    const HttpRequest route_request{
        .path = request.path,
        .authorization = request.get_header_value("Authorization"),
        .host = request.get_header_value("Host"),
        .read_body = [&](MemoryReservation& reservation) { return read_body(request, response, *reader, reservation); },
        .require_connected = [this, &request] { require_connected(request); }};
    try {
      set_response(route(route_request), response);
    } catch (const std::exception& error) {
      set_error_response(to_http_error(error), response);
    }
  }

  const std::string& get_address() const { return address_; }
  int get_port() const { return port_; }

  std::map<int, Index> get_response_counts() const {
    const std::scoped_lock lock(mutex_);
    return response_counts_;
  }

 private:
  /// Unlike the base class, reads through a `ConnectionStream`, and closes the socket after an exception too.
  bool process_and_close_socket(socket_t socket) override {
    const httplib::detail::scope_exit close_socket([socket] {
      httplib::detail::shutdown_socket(socket);
      httplib::detail::close_socket(socket);
    });
    const auto serve_request = [this](httplib::Stream& socket_stream, bool is_last_request, bool& is_closed) {
      ConnectionStream stream(socket_stream, is_stopping_);
      const auto restore_headers = std::bind_front(&ConnectionStream::restore_raw_headers, &stream);
      return process_request(stream, {}, 0, address_, port_, is_last_request, is_closed, restore_headers) &&
             !stream.has_failed();
    };
    try {
      return httplib::detail::process_server_socket(svr_sock_, socket, keep_alive_max_count_, keep_alive_timeout_sec_,
                                                    kIoTimeout.count(), 0, kIoTimeout.count(), 0, serve_request);
    } catch (const std::exception&) {
      return false;  // The response may have begun, so closing the connection is the only way to report the error.
    }
  }

  bool has_allowed_origin(const httplib::Request& request) const {
    return std::ranges::contains(allowed_origins_, request.get_header_value("Origin"));
  }

  /// A CORS preflight carries no credentials, so it is answered without them.
  void answer_preflight(const httplib::Request& request, httplib::Response& response) const {
    if (!has_allowed_origin(request)) {
      return set_error_response(
          {Status::forbidden, "the Origin is not allowed; start the server with --allowed-origin for it"}, response);
    }
    response.status = httplib::StatusCode::NoContent_204;
    response.set_header("Access-Control-Allow-Methods", "GET, POST");
    response.set_header("Access-Control-Allow-Headers", request.get_header_value("Access-Control-Request-Headers"));
    response.set_header("Access-Control-Max-Age", "600");
  }

  void require_connected(const httplib::Request& request) const {
    if (!is_stopping_ && !request.is_connection_closed()) return;
    throw HttpError(Status::client_closed_request, "the connection was closed, or the server has stopped");
  }

  /// Returns the error for a status that cpp-httplib has set.
  HttpError make_error(Status status, const httplib::Request& request) const {
    if (status == Status::not_found) {
      return {status, fmt::format("there is no {} {:.80}", request.method, request.path)};
    }
    if (status != Status::content_too_large) return {status, httplib::status_message(static_cast<int>(status))};
    return {status, fmt::format("the body is over {}; shorten it, or raise the server's --max-body",
                                format_bytes(static_cast<Index>(max_body_bytes_)))};
  }

  std::string read_body(const httplib::Request& request, const httplib::Response& response,
                        const httplib::ContentReader& reader, MemoryReservation& reservation) const {
    // A web page can post other types to a local port without a CORS preflight.
    if (!request.get_header_value("Content-Type").starts_with("application/json")) {
      throw HttpError(Status::unsupported_media_type, "send the body with the header 'Content-Type: application/json'");
    }
    const std::size_t content_length = request.get_header_value_u64("Content-Length");
    if (content_length > max_body_bytes_) throw make_error(Status::content_too_large, request);
    std::string body;
    body.reserve(content_length);  // Untouched pages take no memory, so only received bytes count against the budget.
    std::exception_ptr budget_error;
    const bool is_complete = reader([&](const char* bytes, std::size_t byte_count) {
      // After a rejection the rest is discarded, because a client reads no response until it has sent its body.
      if (budget_error) return true;
      try {
        reservation.resize(static_cast<Index>(body.size() + byte_count));
        body.append(bytes, byte_count);
      } catch (const HttpError&) {
        budget_error = std::current_exception();
        std::string().swap(body);
        reservation.resize(0);
      }
      return true;
    });
    if (!is_complete) throw make_error(static_cast<Status>(response.status), request);
    if (budget_error) std::rethrow_exception(budget_error);
    return body;
  }

  std::size_t max_body_bytes_;
  std::vector<std::string> allowed_origins_;
  std::string address_;
  int port_ = 0;
  std::atomic<bool> is_stopping_ = false;
  mutable std::mutex mutex_;
  std::map<int, Index> response_counts_;
  std::thread thread_;
};

HttpServer::HttpServer(const Options& options) : listener_(std::make_unique<Listener>(options)) {}
HttpServer::~HttpServer() = default;

void HttpServer::add_get_route(const std::string& path, const Route& route) {
  listener_->Get(path, [&listener = *listener_, route](const httplib::Request& request, httplib::Response& response) {
    listener.run_route(route, request, response, nullptr);
  });
}

void HttpServer::add_post_route(const std::string& path, const Route& route) {
  listener_->Post(path, [&listener = *listener_, route](const auto& request, auto& response, const auto& reader) {
    listener.run_route(route, request, response, &reader);
  });
}

void HttpServer::start() { listener_->start(); }
std::string HttpServer::get_address() const { return listener_->get_address(); }
int HttpServer::get_port() const { return listener_->get_port(); }
std::map<int, Index> HttpServer::get_response_counts() const { return listener_->get_response_counts(); }

}  // namespace rankwise::server
