#pragma once

#include <memory>
#include <optional>
#include <string>

#include "server/completion_writer.hpp"

namespace rankwise::server {

/// Sends the output of a /v1/responses request, as a response object or as its events. Its destruction cancels the
/// request.
class ResponsesWriter : public std::enable_shared_from_this<ResponsesWriter> {
 public:
  /// `settings` holds the request's fields that the response object repeats.
  ResponsesWriter(std::shared_ptr<PendingRequest> pending, std::unique_ptr<Dispatcher::RequestHandle> handle,
                  CompletionWriter::Options options, const Json& settings);

  HttpResponse make_response();

 private:
  enum class ItemKind : std::uint8_t { reasoning, message, function_call };

  void write_events(const HttpResponse::Send& send);
  /// Adds all output to `response_`, and sends its events if the request is streamed.
  void receive_output();
  void add_output(const ChoiceOutput& output);
  void open_item(ItemKind kind, Json item);
  void append_to_item(const std::string& delta);
  void close_item(std::string_view status);
  /// Sends an event about the open item.
  void send_item_event(const std::string& type, Json fields);
  void send_event(const std::string& type, Json fields);

  std::shared_ptr<PendingRequest> pending_;
  std::unique_ptr<Dispatcher::RequestHandle> handle_;
  CompletionWriter::Options options_;
  HttpResponse::Send send_;  ///< Null unless the request is streamed.
  Index event_count_ = 0;
  Index reasoning_token_count_ = 0;
  Json response_;
  std::optional<ItemKind> item_kind_;  ///< Set while the last item of the response's "output" is open.
  std::string item_text_;
};

}  // namespace rankwise::server
