#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/completion_serializer.hpp"
#include "server/dispatcher.hpp"

namespace rankwise::server {

/// Sends a request's output, on its connection's thread. Its destruction cancels the request.
class CompletionWriter : public std::enable_shared_from_this<CompletionWriter> {
 public:
  struct Options {
    const Tokenizer* tokenizer = nullptr;
    std::string model_name;
    bool streams_usage = false;
    std::function<void()> require_connected;
  };

  CompletionWriter(std::shared_ptr<PendingRequest> pending, std::unique_ptr<Dispatcher::RequestHandle> handle,
                   Options options);

  /// Returns server-sent events at once if the request is streamed, and otherwise waits for all output.
  HttpResponse make_response();

 private:
  void write_object(const HttpResponse::Send& send);
  void write_events(const HttpResponse::Send& send);
  /// Waits for the next batch, and replaces `batch_` with it.
  void receive_batch();
  /// Returns null unless the response has the prompt.
  const ChoiceOutput* find_prompt_output(Index prompt_index) const;
  /// Writes a choice's part of `batch_`, preceded by the echo the first time.
  void write_choice(CompletionSerializer& serializer, Index choice_index);
  std::string get_usage() const;

  std::shared_ptr<PendingRequest> pending_;
  const GenerationRequest& request_;
  std::unique_ptr<Dispatcher::RequestHandle> handle_;
  Options options_;
  PendingRequest::Batch batch_;
  Index completion_token_count_ = 0;

  struct PromptState {
    std::optional<ChoiceOutput> output;  ///< Set once it is known, if the response has it.
    Index echo_character_count = 0;
    Index cached_token_count = 0;
  };
  std::vector<PromptState> prompts_;
  std::vector<bool> has_started_;  ///< For each choice.
};

}  // namespace rankwise::server
