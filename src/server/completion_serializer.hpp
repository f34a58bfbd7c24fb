#pragma once

#include <string>
#include <string_view>

#include "generation/output_parser.hpp"
#include "server/http.hpp"

namespace rankwise::server {

/// Writes OpenAI's response objects as JSON text. It builds no JSON tree, and sends its buffer whenever that is full.
class CompletionSerializer {
 public:
  /// `request` must outlive it.
  CompletionSerializer(const GenerationRequest& request, const std::string& model_name, bool is_streamed,
                       HttpResponse::Send send);

  /// Opens a response, or a chunk of a stream, up to the first element of "choices".
  void begin_object();
  /// Writes an element of "choices". `prompt` is null, or the result of `parse_prompt` for a choice's first part.
  /// `text_offset` is added to the offsets of `output`.
  void write_choice(Index index, const ChoiceOutput* prompt, const ChoiceOutput& output, Index text_offset);
  /// `usage` is JSON text, or empty to omit the key. A chat has its `prompt` here, instead of in each choice.
  void end_object(std::string_view usage, const ChoiceOutput* prompt = nullptr);
  /// Ends the stream with "[DONE]".
  void write_done_event() { buffer_ += "data: [DONE]\n\n"; }
  void flush();

 private:
  void write_message(const ChoiceOutput& output);
  void write_prompt_fields(const ChoiceOutput& prompt);
  void write_prompt_logprob_map(const TokenLogprobs& entry);
  void write_completion_logprobs(const ChoiceOutput* echo, const ChoiceOutput& output, Index text_offset);
  void write_top_logprob_map(const TokenLogprobs& entry);
  void write_chat_logprobs(const ChoiceOutput& output);
  void write_chat_token(const TextStream& detokenizer, Token token, double logprob);
  void write_logprob(double logprob);
  void write_string(std::string_view text);
  /// Starts an element of an array or object, with a comma unless it is the first.
  void begin_element();

  const GenerationRequest& request_;
  bool is_streamed_;
  HttpResponse::Send send_;
  std::string object_prefix_;
  std::string buffer_;
  std::vector<bool> has_tool_calls_;  ///< For each choice.
};

/// Returns `prefix` followed by 24 random hexadecimal digits.
std::string make_random_id(std::string_view prefix);

std::string serialize_usage(Index prompt_token_count, Index cached_token_count, Index completion_token_count);

}  // namespace rankwise::server
