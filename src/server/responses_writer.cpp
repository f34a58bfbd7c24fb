#include "server/responses_writer.hpp"

#include <array>
#include <ctime>
#include <utility>

namespace rankwise::server {
namespace {

struct ItemNames {
  const char* id_prefix;
  const char* item_type;
  const char* text_type;  ///< Of its content part, and the prefix of the events for its text.
};

/// Indexed by `ItemKind`.
constexpr std::array<ItemNames, 3> kItemNames{{{"rs_", "reasoning", "reasoning_text"},
                                               {"msg_", "message", "output_text"},
                                               {"fc_", "function_call", "function_call_arguments"}}};

Json make_content_part(std::string_view type, const std::string& text) {
  Json part{{"type", type}, {"text", text}};
  if (type == "output_text") part["annotations"] = Json::array();
  return part;
}

}  // namespace

ResponsesWriter::ResponsesWriter(std::shared_ptr<PendingRequest> pending,
                                 std::unique_ptr<Dispatcher::RequestHandle> handle, CompletionWriter::Options options,
                                 const Json& settings)
    : pending_(std::move(pending)),
      handle_(std::move(handle)),
      options_(std::move(options)),
      response_({{"id", make_random_id("resp_")},
                 {"object", "response"},
                 {"created_at", std::time(nullptr)},
                 {"model", options_.model_name},
                 {"status", "in_progress"},
                 {"output", Json::array()},
                 {"store", false}}) {
  response_.update(settings);
}

HttpResponse ResponsesWriter::make_response() {
  if (pending_->is_streamed()) {
    return {.content_type = "text/event-stream",
            .stream = std::bind_front(&ResponsesWriter::write_events, shared_from_this())};
  }
  receive_output();
  return {serialize_json(response_)};
}

void ResponsesWriter::write_events(const HttpResponse::Send& send) {
  send_ = send;
  for (const char* type : {"created", "in_progress"}) send_event(type, {{"response", response_}});
  try {
    receive_output();
  } catch (const std::exception& error) {
    handle_.reset();
    response_["status"] = "failed";
    response_["error"] = {{"code", "server_error"}, {"message", error.what()}};
  }
  send_event(response_["status"], {{"response", response_}});
}

void ResponsesWriter::receive_output() {
  Index output_token_count = 0;
  ChoiceOutput output;
  while (!output.is_finished()) {
    output = {};
    output = std::move(pending_->wait_for_batch(options_.require_connected).choices.front());
    output_token_count += std::ssize(output.tokens);
    add_output(output);
  }
  handle_.reset();

  const bool is_truncated = output.finish == FinishReason::length;
  const char* const status = is_truncated ? "incomplete" : "completed";
  close_item(status);
  response_["status"] = status;
  if (is_truncated) response_["incomplete_details"] = {{"reason", "max_output_tokens"}};
  const Index input_token_count = std::ssize(pending_->get_request()->prompts.front().tokens);
  response_["usage"] = {{"input_tokens", input_token_count},
                        {"input_tokens_details", {{"cached_tokens", output.stats.cached_token_count}}},
                        {"output_tokens", output_token_count},
                        {"output_tokens_details", {{"reasoning_tokens", reasoning_token_count_}}},
                        {"total_tokens", input_token_count + output_token_count}};
}

void ResponsesWriter::add_output(const ChoiceOutput& output) {
  reasoning_token_count_ += output.reasoning_token_count;
  // The rest of an open call precedes any other output.
  std::span<const ToolCall> calls = output.tool_calls;
  if (!calls.empty() && calls.front().id.empty()) {
    append_to_item(calls.front().arguments);
    calls = calls.subspan(1);
  }
  if (!output.reasoning.empty()) {
    if (item_kind_ != ItemKind::reasoning) {
      open_item(ItemKind::reasoning, {{"summary", Json::array()}, {"content", Json::array()}});
    }
    append_to_item(output.reasoning);
  }
  if (!output.text.empty()) {
    if (item_kind_ != ItemKind::message) {
      open_item(ItemKind::message, {{"role", "assistant"}, {"content", Json::array()}});
    }
    append_to_item(output.text);
  }
  for (const ToolCall& call : calls) {
    open_item(ItemKind::function_call, {{"call_id", call.id}, {"name", call.name}, {"arguments", ""}});
    append_to_item(call.arguments);
  }
}

void ResponsesWriter::open_item(ItemKind kind, Json item) {
  close_item("completed");
  item_kind_ = kind;
  const ItemNames& names = kItemNames[std::to_underlying(kind)];
  item.update({{"id", make_random_id(names.id_prefix)}, {"type", names.item_type}, {"status", "in_progress"}});
  response_["output"].push_back(item);
  send_item_event("output_item.added", {{"item", std::move(item)}});
  if (kind == ItemKind::function_call) return;
  send_item_event("content_part.added", {{"part", make_content_part(names.text_type, "")}});
}

void ResponsesWriter::append_to_item(const std::string& delta) {
  if (!item_kind_ || delta.empty()) return;
  item_text_ += delta;
  send_item_event(fmt::format("{}.delta", kItemNames[std::to_underlying(*item_kind_)].text_type), {{"delta", delta}});
}

void ResponsesWriter::close_item(std::string_view status) {
  if (!item_kind_) return;
  const std::string text_type = kItemNames[std::to_underlying(*item_kind_)].text_type;
  const std::string text = std::exchange(item_text_, {});
  Json& item = response_["output"].back();
  item["status"] = status;
  if (item_kind_ == ItemKind::function_call) {
    item["arguments"] = text;
    send_item_event(text_type + ".done", {{"name", item["name"]}, {"arguments", text}});
  } else {
    item["content"].push_back(make_content_part(text_type, text));
    send_item_event(text_type + ".done", {{"text", text}});
    send_item_event("content_part.done", {{"part", item["content"].back()}});
  }
  send_item_event("output_item.done", {{"item", item}});
  item_kind_.reset();
}

void ResponsesWriter::send_item_event(const std::string& type, Json fields) {
  const Json& items = response_["output"];
  fields["output_index"] = items.size() - 1;
  if (!fields.contains("item")) {
    fields["item_id"] = items.back()["id"];
    if (item_kind_ != ItemKind::function_call) fields["content_index"] = 0;
  }
  if (type.starts_with("output_text")) fields["logprobs"] = Json::array();
  send_event(type, std::move(fields));
}

void ResponsesWriter::send_event(const std::string& type, Json fields) {
  if (!send_) return;
  fields.update({{"type", "response." + type}, {"sequence_number", event_count_++}});
  send_(fmt::format("event: response.{}\ndata: {}\n\n", type, serialize_json(fields)));
}

}  // namespace rankwise::server
