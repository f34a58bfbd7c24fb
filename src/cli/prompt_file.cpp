#include "cli/prompt_file.hpp"

#include <algorithm>
#include <utility>

#include "cli/line_input.hpp"
#include "generation/request_json.hpp"

namespace rankwise {
namespace {

constexpr Index kMaxChoicesPerRow = 16384;

/// Returns the body of an OpenAI batch row, or else the row itself.
JsonFields unwrap_batch_row(JsonFields row) {
  Json body = row.take_value("body");
  if (body.is_null()) return row;
  static const Json routes = parse_json(R"({"method": ["POST"], "url": ["/v1/chat/completions", "/v1/completions"]})");
  row.reject_remaining(routes);
  return {std::move(body), "'body'"};
}

/// Sets `id` first, so that an invalid row has it too.
GenerationRequest parse_jsonl_row(std::string_view line, const TextProcessor& processor, GenerationRequest defaults,
                                  Json& id) {
  JsonFields row = JsonFields::parse(line, "the row");
  id = row.take_verbatim("custom_id");
  if (id.is_null()) id = row.take_verbatim("id");
  JsonFields fields = unwrap_batch_row(std::move(row));
  // MODEL selects the model, and `generate` has no prefix cache.
  for (const char* key : {"model", "cache_salt"}) fields.take_string(key);

  defaults.is_chat = fields.has_value("messages");
  const bool has_tokens = fields.has_value("tokens");
  require(int{defaults.is_chat} + int{has_tokens} + int{fields.has_value("prompt")} == 1,
          "a row needs exactly one non-empty 'prompt', 'tokens' or 'messages'");
  GenerationRequest request = read_generation_params(fields, std::move(defaults), kMaxChoicesPerRow);
  if (request.echo) throw_invalid_field("echo", "is not supported by `generate`; use 'prompt_logprobs', or `serve`");
  if (has_tokens) {
    request.prompts = {{read_token_ids(fields.take_value("tokens"), "tokens")}};
    reject_unsupported_fields(fields);
  } else {
    read_prompts(fields, request, processor, kMaxChoicesPerRow);
  }
  return request;
}

}  // namespace

std::vector<PromptRow> read_prompt_file(const std::filesystem::path& path, const TextProcessor& processor,
                                        const GenerationRequest& defaults) {
  std::vector<PromptRow> rows;
  const bool is_jsonl = is_jsonl_path(path);
  const auto read_row = [&](std::string_view line) {
    PromptRow& row = rows.emplace_back();
    GenerationRequest request = is_jsonl ? parse_jsonl_row(line, processor, defaults, row.id) : defaults;
    if (!is_jsonl) request.prompts = {{processor.encode_text(line)}};
    request.sampling = merge_sampling_flags(request.sampling);
    processor.prepare_request(request);
    row.request = std::move(request);
  };
  for_each_line(path, read_row, [&](std::string message) { rows.back().error = std::move(message); });
  require(!rows.empty(), "{} has no prompts; write one on each line", path.string());
  if (std::ranges::none_of(rows, &std::string::empty, &PromptRow::error)) throw Error(rows.front().error);
  return rows;
}

}  // namespace rankwise
