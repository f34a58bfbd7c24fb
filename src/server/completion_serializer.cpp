#include "server/completion_serializer.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <ctime>
#include <random>
#include <ranges>
#include <utility>

#include "core/json.hpp"
#include "text/unicode.hpp"

namespace rankwise::server {
namespace {

constexpr std::size_t kFlushThresholdBytes = 16 << 10;

std::string format_token_id(Token token) { return fmt::format("token_id:{}", token); }

/// Returns the token's own text. If that is not UTF-8, returns the characters that it completes, or else its id.
std::string get_token_label(Token token, const DecodedToken& decoded) {
  const std::string& label =
      get_valid_utf8_length(decoded.bytes) == decoded.bytes.size() ? decoded.bytes : decoded.text;
  return label.empty() ? format_token_id(token) : label;
}

std::string get_token_label(Token token, TextStream detokenizer) {
  return get_token_label(token, detokenizer.decode_token(token));
}

}  // namespace

CompletionSerializer::CompletionSerializer(const GenerationRequest& request, const std::string& model_name,
                                           bool is_streamed, HttpResponse::Send send)
    : request_(request),
      is_streamed_(is_streamed),
      send_(std::move(send)),
      has_tool_calls_(request.get_choice_count()) {
  const char* const chat_object = is_streamed ? "chat.completion.chunk" : "chat.completion";
  object_prefix_ = fmt::format(R"({}{{"id":"{}","object":"{}","created":{},"model":{},"choices":[)",
                               is_streamed ? "data: " : "", make_random_id(request.is_chat ? "chatcmpl-" : "cmpl-"),
                               request.is_chat ? chat_object : "text_completion", std::time(nullptr),
                               serialize_json(Json(model_name)));
}

void CompletionSerializer::begin_object() { buffer_ += object_prefix_; }

void CompletionSerializer::end_object(std::string_view usage, const ChoiceOutput* prompt) {
  buffer_ += ']';
  if (prompt != nullptr && request_.is_chat) write_prompt_fields(*prompt);
  buffer_ += usage.empty() ? "}" : fmt::format(R"(,"usage":{}}})", usage);
  if (is_streamed_) buffer_ += "\n\n";
  if (buffer_.size() >= kFlushThresholdBytes) flush();
}

void CompletionSerializer::write_choice(Index index, const ChoiceOutput* prompt, const ChoiceOutput& output,
                                        Index text_offset) {
  const ChoiceOutput* const echo = request_.echo ? prompt : nullptr;
  if (!output.tool_calls.empty()) has_tool_calls_[index] = true;
  begin_element();
  buffer_ += fmt::format(R"({{"index":{},)", index);
  if (request_.is_chat) {
    write_message(output);
  } else {
    buffer_ += R"("text":)";
    write_string(echo != nullptr ? echo->text + output.text : output.text);
    if (prompt != nullptr) write_prompt_fields(*prompt);
  }
  if (request_.returns_token_ids) buffer_ += fmt::format(R"(,"token_ids":[{}])", fmt::join(output.tokens, ","));

  buffer_ += R"(,"logprobs":)";
  if (!request_.top_logprob_count) {
    buffer_ += "null";
  } else if (request_.is_chat) {
    write_chat_logprobs(output);
  } else {
    write_completion_logprobs(echo, output, text_offset);
  }
  buffer_ += output.is_finished()
                 ? fmt::format(R"(,"finish_reason":"{}"}})", get_finish_reason(output.finish, has_tool_calls_[index]))
                 : R"(,"finish_reason":null})";
}

void CompletionSerializer::write_message(const ChoiceOutput& output) {
  buffer_ += is_streamed_ ? R"("delta":{)" : R"("message":{)";
  // A stream opens each choice with a delta that has no tokens.
  if (!is_streamed_ || output.tokens.empty()) buffer_ += R"("role":"assistant",)";
  buffer_ += R"("content":)";
  if (output.text.empty() && !output.tool_calls.empty()) {
    buffer_ += "null";
  } else {
    write_string(output.text);
  }
  if (!output.reasoning.empty()) {
    buffer_ += R"(,"reasoning_content":)";
    write_string(output.reasoning);
  }
  if (!output.tool_calls.empty()) {
    buffer_ += R"(,"tool_calls":[)";
    for (const ToolCall& call : output.tool_calls) {
      Json object = serialize_tool_call(call);
      if (is_streamed_) object["index"] = call.index;
      begin_element();
      buffer_ += serialize_json(object);
    }
    buffer_ += ']';
  }
  buffer_ += '}';
}

void CompletionSerializer::write_prompt_fields(const ChoiceOutput& prompt) {
  if (request_.returns_token_ids) buffer_ += fmt::format(R"(,"prompt_token_ids":[{}])", fmt::join(prompt.tokens, ","));
  if (!request_.prompt_top_logprob_count) return;
  buffer_ += R"(,"prompt_logprobs":[)";
  for (const TokenLogprobs& entry : prompt.logprobs) {
    begin_element();
    write_prompt_logprob_map(entry);
  }
  buffer_ += ']';
}

/// vLLM's form, which is keyed by token id. The rank of a token outside the top list is unknown.
void CompletionSerializer::write_prompt_logprob_map(const TokenLogprobs& entry) {
  if (!entry.logprobs) {
    buffer_ += "null";
    return;
  }
  const auto top_list = entry.logprobs->top_logprobs | std::views::take(request_.prompt_top_logprob_count.value_or(0));
  const auto write_member = [&](Token token, double logprob) {
    const auto top = std::ranges::find(top_list, token, &Logprobs::TopLogprob::token);
    begin_element();
    buffer_ += fmt::format(R"("{}":{{"logprob":)", token);
    write_logprob(logprob);
    buffer_ += fmt::format(R"(,"rank":{},"decoded_token":)",
                           top == top_list.end() ? "null" : std::to_string(top - top_list.begin() + 1));
    write_string(get_token_label(token, entry.detokenizer));
    buffer_ += '}';
  };
  buffer_ += '{';
  write_member(entry.token, entry.logprobs->logprob);
  for (const auto& [token, logprob] : top_list) {
    if (token != entry.token) write_member(token, logprob);
  }
  buffer_ += '}';
}

void CompletionSerializer::write_completion_logprobs(const ChoiceOutput* echo, const ChoiceOutput& output,
                                                     Index text_offset) {
  const auto write_array = [&](std::string_view key, const auto& write_entry) {
    begin_element();
    buffer_ += fmt::format(R"("{}":[)", key);
    for (const ChoiceOutput* part : {echo, &output}) {
      if (part == nullptr) continue;
      for (const TokenLogprobs& entry : part->logprobs) {
        begin_element();
        write_entry(entry, part == echo ? 0 : text_offset);
      }
    }
    buffer_ += ']';
  };
  buffer_ += '{';
  write_array("tokens", [&](const TokenLogprobs& entry, Index /*offset*/) {
    write_string(get_token_label(entry.token, entry.detokenizer));
  });
  write_array("text_offset",
              [&](const TokenLogprobs& entry, Index offset) { buffer_ += std::to_string(offset + entry.text_offset); });
  write_array("token_logprobs", [&](const TokenLogprobs& entry, Index /*offset*/) {
    if (entry.logprobs) {
      write_logprob(entry.logprobs->logprob);
    } else {
      buffer_ += "null";
    }
  });
  write_array("top_logprobs", [&](const TokenLogprobs& entry, Index /*offset*/) { write_top_logprob_map(entry); });
  buffer_ += '}';
}

/// Maps the labels of the token and of the most probable tokens to logprobs. A repeated label is replaced by the id.
void CompletionSerializer::write_top_logprob_map(const TokenLogprobs& entry) {
  if (!entry.logprobs) {
    buffer_ += "null";
    return;
  }
  std::vector<std::string> labels;
  const auto write_member = [&](Token token, double logprob) {
    std::string label = get_token_label(token, entry.detokenizer);
    labels.push_back(std::ranges::contains(labels, label) ? format_token_id(token) : std::move(label));
    begin_element();
    write_string(labels.back());
    buffer_ += ':';
    write_logprob(logprob);
  };
  buffer_ += '{';
  write_member(entry.token, entry.logprobs->logprob);
  for (const auto& [token, logprob] :
       entry.logprobs->top_logprobs | std::views::take(request_.top_logprob_count.value_or(0))) {
    if (token != entry.token) write_member(token, logprob);
  }
  buffer_ += '}';
}

void CompletionSerializer::write_chat_logprobs(const ChoiceOutput& output) {
  buffer_ += R"({"content":[)";
  for (const TokenLogprobs& entry : output.logprobs) {
    if (!entry.logprobs) continue;
    write_chat_token(entry.detokenizer, entry.token, entry.logprobs->logprob);
    buffer_ += R"(,"top_logprobs":[)";
    for (const auto& [token, logprob] : entry.logprobs->top_logprobs) {
      write_chat_token(entry.detokenizer, token, logprob);
      buffer_ += '}';
    }
    buffer_ += "]}";
  }
  buffer_ += "]}";
}

/// Leaves the object open.
void CompletionSerializer::write_chat_token(const TextStream& detokenizer, Token token, double logprob) {
  const DecodedToken decoded = TextStream(detokenizer).decode_token(token);
  begin_element();
  buffer_ += R"({"token":)";
  write_string(get_token_label(token, decoded));
  buffer_ += R"(,"logprob":)";
  write_logprob(logprob);
  const auto to_number = [](unsigned char byte) { return int{byte}; };
  buffer_ += fmt::format(R"(,"bytes":[{}])", fmt::join(std::views::transform(decoded.bytes, to_number), ","));
}

void CompletionSerializer::write_logprob(double logprob) {
  const std::string text = fmt::to_string(clamp_logprob(logprob));
  buffer_ += text;
  if (text.find_first_of(".e") == std::string::npos) buffer_ += ".0";  // Typed clients expect a float.
}

void CompletionSerializer::write_string(std::string_view text) {
  const auto needs_escape = [](unsigned char byte) { return byte < ' ' || byte == '"' || byte == '\\'; };
  if (std::ranges::any_of(text, needs_escape)) {
    buffer_ += serialize_json(Json(text));
  } else {
    buffer_.append(1, '"').append(text).append(1, '"');
  }
}

void CompletionSerializer::begin_element() {
  if (buffer_.back() != '[' && buffer_.back() != '{') buffer_ += ',';
  if (buffer_.size() >= kFlushThresholdBytes) flush();
}

void CompletionSerializer::flush() {
  send_(buffer_);
  buffer_.clear();
}

std::string make_random_id(std::string_view prefix) {
  std::random_device random;
  return fmt::format("{}{:08x}{:08x}{:08x}", prefix, random(), random(), random());
}

std::string serialize_usage(Index prompt_token_count, Index cached_token_count, Index completion_token_count) {
  return serialize_json({{"prompt_tokens", prompt_token_count},
                         {"completion_tokens", completion_token_count},
                         {"total_tokens", prompt_token_count + completion_token_count},
                         {"prompt_tokens_details", {{"cached_tokens", cached_token_count}}}});
}

std::string serialize_error(const HttpError& error) {
  const auto to_json = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
  const Json object{{"message", error.what()},
                    {"type", error.get_status() < Status::internal_error ? "invalid_request_error" : "server_error"},
                    {"param", to_json(error.get_parameter())},
                    {"code", to_json(error.get_code())}};
  return serialize_json({{"error", object}});
}

}  // namespace rankwise::server
