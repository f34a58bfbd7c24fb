#include "server/server.hpp"

#include <malloc.h>

#include <algorithm>
#include <filesystem>
#include <utility>

#include "core/log.hpp"
#include "generation/request_json.hpp"
#include "server/access_control.hpp"
#include "server/completion_writer.hpp"
#include "server/responses_request.hpp"
#include "server/responses_writer.hpp"
#include "server/tokenizer_routes.hpp"

namespace rankwise::server {
namespace {

/// Beyond one for each completion: for /health and /metrics, for rejections, and for idle connections.
constexpr Index kExtraConnectionCount = 256;
constexpr Index kDefaultCompletionTokens = 16;
constexpr std::size_t kMaxCacheSaltBytes = 256;

constexpr std::string_view kModelPathPrefix = "/v1/models/";

constexpr Index kDefaultRequestMemoryBytes = Index{256} << 20;
/// The memory that parsing, templating and tokenizing take for each byte of a body.
constexpr Index kParseBytesPerBodyByte = 32;
/// Larger bodies are parsed one at a time, which bounds their memory and leaves cores to the engine.
constexpr Index kMaxConcurrentBodyBytes = 64 << 10;

/// By default glibc raises these thresholds after a large block is freed, and each thread's arena then retains tens of
/// MiB that no reservation covers.
void limit_retained_heap_memory() {
  constexpr int kMmapThresholdBytes = 2 << 20;
  mallopt(M_MMAP_THRESHOLD, kMmapThresholdBytes);
  mallopt(M_TRIM_THRESHOLD, 2 * kMmapThresholdBytes);
}

}  // namespace

Server::Server(ServerOptions options, TextProcessor& processor, const std::atomic<bool>& is_draining)
    : options_(std::move(options)),
      processor_(processor),
      memory_budget_(options_.request_memory_bytes.value_or(
          std::max(kDefaultRequestMemoryBytes, 2 * kParseBytesPerBodyByte * options_.max_body_bytes))),
      dispatcher_(processor, options_.max_requests, is_draining),
      http_({options_.host, options_.port, options_.max_requests + kExtraConnectionCount, options_.max_body_bytes,
             options_.allowed_origins}) {
  processor.get_tokenizer();  // Throws if there is none.
  try {
    processor.get_chat_template();
  } catch (const Error& error) {
    log_info(fmt::format("chat requests will be rejected: {}", error.what()));
  }
  const bool is_loopback = is_loopback_host(http_.get_address());
  if (options_.api_keys.empty() && !is_loopback) {
    log_warning(fmt::format("anyone who can reach {} can use the model; set RANKWISE_API_KEY", options_.host));
  }
  checks_host_ = !options_.allowed_hosts.empty() || (options_.api_keys.empty() && is_loopback);
  options_.allowed_hosts.push_back(options_.host);

  http_.add_get_route("/health", [this](const HttpRequest& request) {
    check_host_header(request);
    dispatcher_.check_capacity(0);
    return HttpResponse{R"({"status":"ok"})"};
  });
  http_.add_get_route("/metrics", std::bind_front(&Server::report_metrics, this));
  http_.add_get_route("/v1/models", std::bind_front(&Server::list_models, this));
  http_.add_get_route(fmt::format("{}.{{1,1024}}", kModelPathPrefix), std::bind_front(&Server::get_model, this));
  http_.add_post_route("/v1/completions", std::bind_front(&Server::create_completion, this, Api::completions));
  http_.add_post_route("/v1/chat/completions",
                       std::bind_front(&Server::create_completion, this, Api::chat_completions));
  http_.add_post_route("/v1/responses", std::bind_front(&Server::create_completion, this, Api::responses));
  http_.add_post_route("/tokenize", std::bind_front(&Server::tokenize, this));
  http_.add_post_route("/detokenize", std::bind_front(&Server::detokenize, this));
  http_.add_post_route("/update_weights_from_disk", std::bind_front(&Server::update_weights, this));
}

std::string Server::get_url() const {
  const bool is_ipv6 = options_.host.contains(':');
  return fmt::format("http://{}:{}/v1", is_ipv6 ? fmt::format("[{}]", options_.host) : options_.host, http_.get_port());
}

void Server::run(Engine& engine) {
  limits_ = engine.get_limits();
  processor_.set_context_length(limits_.context_length);
  limit_retained_heap_memory();
  http_.start();
  dispatcher_.run(engine);
}

void Server::check_host_header(const HttpRequest& request) const {
  if (checks_host_) check_host(request.host, options_.allowed_hosts);
}

Index Server::authorize(const HttpRequest& request) const {
  check_host_header(request);
  return options_.api_keys.empty() ? 0 : authenticate(request.authorization, options_.api_keys);
}

void Server::check_model_name(std::string_view name) const {
  if (name == options_.model_name) return;
  throw HttpError(Status::not_found,
                  fmt::format("this server has the model '{}', not '{:.80}'", options_.model_name, name), "model",
                  "model_not_found");
}

void Server::read_fields(const HttpRequest& request, Index slot_count,
                         const std::function<void(JsonFields&)>& consume) {
  // The order of these three declarations frees the body and its reservation before the next large body is parsed.
  std::unique_lock large_body_lock(large_body_mutex_, std::defer_lock);
  MemoryReservation reservation(memory_budget_);
  const std::string body = request.read_body(reservation);
  if (std::ssize(body) > kMaxConcurrentBodyBytes) {
    large_body_lock.lock();
    request.require_connected();
  }
  dispatcher_.check_capacity(slot_count);
  reservation.resize(std::ssize(body) * kParseBytesPerBodyByte);
  JsonFields fields = JsonFields::parse(body, "the body");
  if (const auto name = fields.take_string("model")) check_model_name(*name);
  consume(fields);
}

Server::CompletionRequest Server::parse_request(Api api, JsonFields& fields, Index key_index) const {
  const bool is_chat = api != Api::completions;
  CompletionRequest request{.is_streamed = fields.take_boolean("stream").value_or(false)};
  if (api == Api::responses) request.response_settings = convert_responses_request(fields);
  if (Json value = fields.take_value("stream_options"); !value.is_null()) {
    JsonFields stream_options(std::move(value), "'stream_options'");
    request.streams_usage = stream_options.take_boolean("include_usage").value_or(false);
    reject_unsupported_fields(stream_options);
  }
  const std::string cache_salt = fields.take_string("cache_salt").value_or("");
  if (cache_salt.size() > kMaxCacheSaltBytes) {
    throw_invalid_field("cache_salt", fmt::format("must have at most {} bytes", kMaxCacheSaltBytes));
  }

  request.generation =
      read_generation_params(fields,
                             {.is_chat = is_chat,
                              .max_tokens = is_chat ? kUnlimitedTokens : kDefaultCompletionTokens,
                              .sampling = merge_sampling(options_.default_sampling, {.temperature = 1}),
                              .cache_namespace = fmt::format("{}:{}", key_index, cache_salt)},
                             options_.max_requests);
  if (request.is_streamed && request.generation.prompt_top_logprob_count) {
    throw_invalid_field("prompt_logprobs", "is not supported with 'stream'; remove one of them");
  }
  read_prompts(fields, request.generation, processor_, options_.max_requests);
  return request;
}

HttpResponse Server::create_completion(Api api, const HttpRequest& request) {
  const Index key_index = authorize(request);
  CompletionRequest parsed;
  read_fields(request, 1, [&](JsonFields& fields) { parsed = parse_request(api, fields, key_index); });
  processor_.prepare_request(parsed.generation);  // Outside `read_fields`, which may hold a lock.
  const Index slot_count = std::min(parsed.generation.get_choice_count(), limits_.max_running_sequences);
  const auto pending = std::make_shared<PendingRequest>(std::move(parsed.generation), parsed.is_streamed,
                                                        memory_budget_, limits_.context_length, slot_count);
  auto handle = std::make_unique<Dispatcher::RequestHandle>(dispatcher_, pending, slot_count);
  const CompletionWriter::Options options{processor_.find_tokenizer(), options_.model_name, parsed.streams_usage,
                                          request.require_connected};
  if (api == Api::responses) {
    return std::make_shared<ResponsesWriter>(pending, std::move(handle), options, parsed.response_settings)
        ->make_response();
  }
  return std::make_shared<CompletionWriter>(pending, std::move(handle), options)->make_response();
}

HttpResponse Server::tokenize(const HttpRequest& request) {
  authorize(request);
  HttpResponse response;
  read_fields(request, 0, [&](JsonFields& fields) { response.body = tokenize_request(fields, processor_); });
  return response;
}

HttpResponse Server::detokenize(const HttpRequest& request) {
  authorize(request);
  HttpResponse response;
  MemoryReservation reservation(memory_budget_);
  read_fields(request, 0,
              [&](JsonFields& fields) { response.body = detokenize_request(fields, processor_, reservation); });
  return response;
}

HttpResponse Server::update_weights(const HttpRequest& request) {
  authorize(request);
  std::string directory;
  read_fields(request, 0, [&](JsonFields& fields) {
    if (!options_.allows_weight_updates) {
      throw HttpError(Status::forbidden, "weight updates are off; start the server with --allow-weight-update");
    }
    directory = fields.take_string("model_path").value_or("");
    fields.discard_if_equal("flush_cache", true);
    fields.reject_remaining();
  });
  std::error_code error;
  if (!std::filesystem::is_directory(directory, error)) {
    throw_invalid_field("model_path", "must be a model directory on the server's hosts");
  }
  const Seconds time = dispatcher_.update_weights(directory);
  const std::string message = fmt::format("loaded the weights of {:?} in {:.3f} s", directory, time.count());
  log_info(message);
  return {serialize_json({{"success", true}, {"message", message}, {"seconds", time.count()}})};
}

Json Server::describe_model() const {
  return {{"id", options_.model_name},
          {"object", "model"},
          {"created", start_time_},
          {"owned_by", "rankwise"},
          {"max_model_len", limits_.context_length}};
}

HttpResponse Server::list_models(const HttpRequest& request) const {
  authorize(request);
  return {serialize_json({{"object", "list"}, {"data", Json::array({describe_model()})}})};
}

HttpResponse Server::get_model(const HttpRequest& request) const {
  authorize(request);
  check_model_name(request.path.substr(kModelPathPrefix.size()));
  return {serialize_json(describe_model())};
}

HttpResponse Server::report_metrics(const HttpRequest& request) const {
  authorize(request);
  Metrics metrics = dispatcher_.get_metrics();
  metrics.page_count = limits_.page_count;
  metrics.request_memory_bytes = memory_budget_.get_reserved_bytes();
  metrics.response_counts = http_.get_response_counts();
  return {metrics.serialize(), "text/plain; version=0.0.4; charset=utf-8"};
}

}  // namespace rankwise::server
