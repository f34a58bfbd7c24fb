#pragma once

#include <atomic>
#include <ctime>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "generation/json_fields.hpp"
#include "server/dispatcher.hpp"
#include "server/http.hpp"

namespace rankwise::server {

struct ServerOptions {
  std::string host = "127.0.0.1";
  int port = 8000;
  std::string model_name;
  std::vector<std::string> api_keys;  ///< None is empty. Each has its own prefix-cache namespace.
  std::vector<std::string> allowed_hosts;
  std::vector<std::string> allowed_origins;
  Index max_requests = 512;  ///< Completions, running or waiting.
  Index max_body_bytes = Index{4} << 20;
  std::optional<Index> request_memory_bytes;  ///< By default 256 MiB, or what `max_body_bytes` needs.
  SamplingOverrides default_sampling;
  bool allows_weight_updates = false;
};

/// The OpenAI API, on the root rank.
class Server {
 public:
  /// Binds the port, so that this cannot fail after the weights have loaded. Once `is_draining` is set, it finishes its
  /// open requests and accepts no more. `processor` must outlive it.
  Server(ServerOptions options, TextProcessor& processor, const std::atomic<bool>& is_draining);

  /// Returns a client's `base_url`.
  std::string get_url() const;
  /// For `Engine::run`. Returns once it has drained.
  void run(Engine& engine);

 private:
  enum class Api : std::uint8_t { completions, chat_completions, responses };

  struct CompletionRequest {
    GenerationRequest generation;
    bool is_streamed = false;
    bool streams_usage = false;
    Json response_settings;  ///< For `Api::responses`.
  };

  void check_host_header(const HttpRequest& request) const;
  /// Checks the Host header and the API key. Returns the key's index, which is 0 if the server has no keys.
  Index authorize(const HttpRequest& request) const;
  void check_model_name(std::string_view name) const;
  /// Calls `consume` with the fields of the body other than "model", while their memory is reserved. `slot_count` is
  /// the minimum number of completions that the request needs.
  void read_fields(const HttpRequest& request, Index slot_count, const std::function<void(JsonFields&)>& consume);
  CompletionRequest parse_request(Api api, JsonFields& fields, Index key_index) const;
  HttpResponse create_completion(Api api, const HttpRequest& request);
  HttpResponse tokenize(const HttpRequest& request);
  HttpResponse detokenize(const HttpRequest& request);
  HttpResponse update_weights(const HttpRequest& request);
  Json describe_model() const;
  HttpResponse list_models(const HttpRequest& request) const;
  HttpResponse get_model(const HttpRequest& request) const;
  HttpResponse report_metrics(const HttpRequest& request) const;

  ServerOptions options_;
  TextProcessor& processor_;
  EngineLimits limits_;
  std::time_t start_time_ = std::time(nullptr);
  bool checks_host_ = false;
  MemoryBudget memory_budget_;
  std::mutex large_body_mutex_;
  Dispatcher dispatcher_;
  HttpServer http_;  ///< Last, because its threads use the other members.
};

}  // namespace rankwise::server
