#include "server/completion_writer.hpp"

#include <ranges>
#include <utility>

#include "text/unicode.hpp"

namespace rankwise::server {
namespace {

/// A response with more token texts than this is sent in chunks, without a Content-Length.
constexpr Index kMaxBufferedTokenTexts = 4096;

bool has_delta(const GenerationRequest& request, const ChoiceOutput& output) {
  return !output.text.empty() || !output.reasoning.empty() || !output.tool_calls.empty() || !output.logprobs.empty() ||
         (request.returns_token_ids && !output.tokens.empty()) || output.is_finished();
}

}  // namespace

CompletionWriter::CompletionWriter(std::shared_ptr<PendingRequest> pending,
                                   std::unique_ptr<Dispatcher::RequestHandle> handle, Options options)
    : pending_(std::move(pending)),
      request_(*pending_->get_request()),
      handle_(std::move(handle)),
      options_(std::move(options)),
      prompts_(request_.prompts.size()),
      has_started_(request_.get_choice_count()) {
  if (!request_.returns_prompt() || request_.needs_prompt_logprobs()) return;
  for (const auto [prompt, state] : std::views::zip(request_.prompts, prompts_)) {
    state.output = parse_prompt(options_.tokenizer, prompt, std::nullopt);
    if (request_.echo) state.echo_character_count = count_characters(state.output->text);
  }
}

HttpResponse CompletionWriter::make_response() {
  if (pending_->is_streamed()) {
    return {.content_type = "text/event-stream",
            .stream = std::bind_front(&CompletionWriter::write_events, shared_from_this())};
  }
  receive_batch();
  Index token_count = completion_token_count_;
  for (const Prompt& prompt : request_.prompts) {
    if (request_.returns_prompt()) token_count += request_.sample_count * std::ssize(prompt.tokens);
  }
  if (token_count * (1 + request_.get_max_top_logprob_count()) > kMaxBufferedTokenTexts) {
    return {.stream = std::bind_front(&CompletionWriter::write_object, shared_from_this())};
  }
  HttpResponse response;
  write_object([&](std::string_view chunk) { response.body += chunk; });
  return response;
}

void CompletionWriter::write_object(const HttpResponse::Send& send) {
  handle_.reset();  // Not earlier, because a stopped HTTP server starts no chunked body.
  CompletionSerializer serializer(request_, options_.model_name, false, send);
  serializer.begin_object();
  for (Index index = 0; index < request_.get_choice_count(); ++index) write_choice(serializer, index);
  serializer.end_object(get_usage(), find_prompt_output(0));
  serializer.flush();
}

void CompletionWriter::write_events(const HttpResponse::Send& send) {
  bool is_inside_event = false;
  try {
    CompletionSerializer serializer(request_, options_.model_name, true, [&](std::string_view chunk) {
      send(chunk);
      if (!chunk.empty()) is_inside_event = !chunk.ends_with("\n\n");
    });
    const std::string_view no_usage = options_.streams_usage ? "null" : "";
    for (Index index = 0; request_.is_chat && index < request_.get_choice_count(); ++index) {
      serializer.begin_object();
      serializer.write_choice(index, nullptr, {}, 0);
      serializer.end_object(no_usage, index == 0 ? find_prompt_output(0) : nullptr);
    }
    while (!batch_.is_last) {
      serializer.flush();
      receive_batch();
      if (batch_.is_last) handle_.reset();
      for (const auto [index, output] : std::views::enumerate(batch_.choices)) {
        if (!has_delta(request_, output)) continue;
        serializer.begin_object();
        write_choice(serializer, index);
        serializer.end_object(no_usage);
      }
    }
    if (options_.streams_usage) {
      serializer.begin_object();
      serializer.end_object(get_usage());
    }
    serializer.write_done_event();
    serializer.flush();
  } catch (const std::exception& error) {
    handle_.reset();
    if (is_inside_event) throw;
    send(fmt::format("data: {}\n\n", serialize_error(to_http_error(error))));
  }
}

void CompletionWriter::receive_batch() {
  batch_ = {};
  batch_ = pending_->wait_for_batch(options_.require_connected);
  for (const ChoiceOutput& output : batch_.choices) completion_token_count_ += std::ssize(output.tokens);
  for (const auto [index, state] : std::views::enumerate(prompts_)) {
    ChoiceOutput& first_choice = batch_.choices[index * request_.sample_count];
    if (first_choice.tokens.empty() && !first_choice.is_finished()) continue;
    state.cached_token_count = first_choice.stats.cached_token_count;
    if (state.output || !request_.needs_prompt_logprobs()) continue;
    state.output = parse_prompt(options_.tokenizer, request_.prompts[index], std::move(first_choice.prompt_logprobs));
    if (request_.echo) state.echo_character_count = count_characters(state.output->text);
  }
}

const ChoiceOutput* CompletionWriter::find_prompt_output(Index prompt_index) const {
  const std::optional<ChoiceOutput>& output = prompts_[prompt_index].output;
  return output ? &*output : nullptr;
}

void CompletionWriter::write_choice(CompletionSerializer& serializer, Index choice_index) {
  const Index prompt_index = choice_index / request_.sample_count;
  serializer.write_choice(choice_index, has_started_[choice_index] ? nullptr : find_prompt_output(prompt_index),
                          batch_.choices[choice_index], prompts_[prompt_index].echo_character_count);
  has_started_[choice_index] = true;
}

std::string CompletionWriter::get_usage() const {
  Index prompt_token_count = 0;
  Index cached_token_count = 0;
  for (const auto [prompt, state] : std::views::zip(request_.prompts, prompts_)) {
    prompt_token_count += std::ssize(prompt.tokens);
    cached_token_count += state.cached_token_count;
  }
  return serialize_usage(prompt_token_count, cached_token_count, completion_token_count_);
}

}  // namespace rankwise::server
