#include "generation/request_json.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "core/parsing.hpp"
#include "generation/chat_json.hpp"
#include "generation/request_error.hpp"
#include "kernels/ops/sampling_math.hpp"

namespace rankwise {
namespace {

constexpr std::size_t kMaxLogitBiases = 1024;

/// Parameters that are unimplemented, at least on one route, and the values at which they have no effect.
constexpr std::string_view kDefaultValues = R"({
  "add_generation_prompt": [true], "best_of": [1], "continue_final_message": [false],
  "continuous_usage_stats": [false], "early_stopping": [false], "echo": [false], "function_call": ["none", "auto"],
  "disable_additional_properties": [false], "disable_any_whitespace": [false], "disable_fallback": [false, true],
  "include_obfuscation": [false], "include_reasoning": [true], "length_penalty": [1], "modalities": [["text"]],
  "parallel_tool_calls": [true, false], "priority": [0],
  "return_token_strs": [false], "return_tokens_as_token_ids": [false], "service_tier": ["auto", "default"],
  "spaces_between_special_tokens": [true], "store": [false], "stream": [false], "tool_choice": ["none", "auto"],
  "top_logprobs": [0], "typical_p": [1], "use_beam_search": [false], "verbosity": ["medium"]
})";

/// Returns `value` if `is_list`, and otherwise a list that holds it.
Json to_json_list(Json value, bool is_list) {
  if (is_list) return value;
  Json list = Json::array();
  list.push_back(std::move(value));
  return list;
}

/// Validates one parameter in isolation, so that the error can name its key.
void validate_field(std::string_view key, const SamplingParams& sampling) try {
  sampling.validate(kUnlimitedTokens);
} catch (const Error& error) {
  throw_invalid_field(key, fmt::format("is out of range: {}", error.what()));
}

SamplingOverrides read_sampling(JsonFields& fields) {
  SamplingOverrides settings{
      .top_k = fields.take_integer("top_k", -1, kUnlimitedTokens),
      .seed = fields.take_integer("seed", std::numeric_limits<Index>::min(), std::numeric_limits<Index>::max())};
  for (const auto& [key, member] : kFloatSettings) {
    settings.*member = fields.take_number(key);
    if (settings.*member) validate_field(key, resolve_sampling(settings));
  }
  return settings;
}

TokenBiases read_logit_bias(const Json& value) {
  const std::string requirement = fmt::format("must map at most {} token ids to numbers", kMaxLogitBiases);
  if (!value.is_object() || value.size() > kMaxLogitBiases) throw_invalid_field("logit_bias", requirement);
  TokenBiases biases;
  for (const auto& [key, bias] : value.items()) {
    const std::optional<Token> token = parse_number<Token>(key);
    if (!token || !bias.is_number()) throw_invalid_field("logit_bias", requirement);
    biases.emplace_back(*token, bias.get<float>());
  }
  validate_field("logit_bias", {.biases = biases});
  return biases;
}

std::vector<std::string> read_stop_strings(Json value) {
  const bool is_list = value.is_array();
  std::vector<std::string> stop_strings;
  for (const Json& element : to_json_list(std::move(value), is_list)) {
    if (!element.is_string()) throw_invalid_field("stop", "must be a string or a list of strings");
    if (!element.get_ref<const std::string&>().empty()) stop_strings.push_back(element);
  }
  return stop_strings;
}

/// A chat's "logprobs" is a boolean, with the count in "top_logprobs". A completion's is the count.
std::optional<int> read_top_logprob_count(JsonFields& fields, const GenerationRequest& defaults) {
  if (!fields.has_value("logprobs") && !fields.has_value("top_logprobs")) return defaults.top_logprob_count;
  if (!defaults.is_chat) {
    fields.discard_if_equal("logprobs", false);
    return fields.take_integer("logprobs", 0, kMaxTopLogprobs);
  }
  const Index count = fields.take_integer("top_logprobs", 0, kMaxTopLogprobs).value_or(0);
  if (fields.take_boolean("logprobs").value_or(false)) return count;
  if (count > 0) throw_invalid_field("top_logprobs", "requires 'logprobs' to be true");
  return std::nullopt;
}

}  // namespace

GenerationRequest read_generation_params(JsonFields& fields, GenerationRequest defaults, Index max_choice_count) {
  GenerationRequest request = std::move(defaults);
  for (const char* label : {"user", "metadata", "safety_identifier", "prompt_cache_key"}) fields.take_value(label);
  request.sample_count = fields.take_integer("n", 1, max_choice_count).value_or(request.sample_count);
  request.sampling = merge_sampling(read_sampling(fields), request.sampling);
  if (fields.has_value("logit_bias")) request.logit_bias = read_logit_bias(fields.take_value("logit_bias"));
  if (fields.has_value("stop")) request.stop_strings = read_stop_strings(fields.take_value("stop"));
  if (fields.has_value("stop_token_ids")) {
    request.stop_tokens = read_token_ids(fields.take_value("stop_token_ids"), "stop_token_ids");
  }
  for (const auto& [key, flag] : {std::pair{"ignore_eos", &request.ignore_eos},
                                  {"include_stop_str_in_output", &request.includes_stop_text},
                                  {"skip_special_tokens", &request.skips_special_tokens},
                                  {"return_token_ids", &request.returns_token_ids}}) {
    *flag = fields.take_boolean(key).value_or(*flag);
  }
  request.min_tokens = fields.take_integer("min_tokens", 0, kUnlimitedTokens).value_or(request.min_tokens);
  request.top_logprob_count = read_top_logprob_count(fields, request);
  if (const auto count = fields.take_integer("prompt_logprobs", 0, kMaxTopLogprobs)) {
    request.prompt_top_logprob_count = count;
  }
  if (auto format = read_output_format(fields)) request.output_format = std::move(format);
  request.echo = !request.is_chat && fields.take_boolean("echo").value_or(false);

  std::optional<Index> max_tokens;
  for (const char* key : {"max_tokens", "max_completion_tokens"}) {
    const std::optional<Index> limit = fields.take_integer(key, request.is_chat ? 1 : 0, kUnlimitedTokens);
    if (limit) max_tokens = std::min(*limit, max_tokens.value_or(*limit));
  }
  request.max_tokens = max_tokens.value_or(request.max_tokens);

  // A chat template writes its own special tokens, and the tokenizer adds them to any other prompt.
  fields.discard_if_equal("add_special_tokens", !request.is_chat);
  return request;
}

void read_prompts(JsonFields& fields, GenerationRequest& request, const TextProcessor& processor,
                  Index max_choice_count) {
  if (request.is_chat) {
    ChatInput input = read_chat_input(fields, processor);
    reject_unsupported_fields(fields);
    request.prompts = {{processor.encode_chat(std::move(input.messages), input.template_kwargs)}};
    request.continues_message = input.template_kwargs.value("continue_final_message", Json()) == true;
    request.tools = std::move(input.tools);
    request.allows_parallel_calls = input.allows_parallel_calls;
    request.call_constraint = input.call_constraint;
    return;
  }

  Json value = fields.take_verbatim("prompt");
  reject_unsupported_fields(fields);
  const bool is_list = value.is_array() && !value.empty() && !value.front().is_number();
  const Json elements = to_json_list(std::move(value), is_list);
  if (request.sample_count * std::ssize(elements) > max_choice_count) {
    throw_invalid_field("prompt", fmt::format("asks for over {} completions; send fewer at a time", max_choice_count));
  }
  std::vector<Prompt>& prompts = request.prompts;
  for (const Json& element : elements) {
    if (const auto* text = element.get_ptr<const std::string*>()) {
      prompts.push_back({processor.encode_text(*text), request.echo ? std::optional(*text) : std::nullopt});
    } else if (element.is_array()) {
      prompts.push_back({read_token_ids(element, "prompt")});
    } else {
      throw_invalid_field("prompt", "must be a string, a list of token ids, or a list of either");
    }
  }
}

std::vector<Token> read_token_ids(const Json& value, std::string_view key) {
  const auto is_token_id = [](const Json& id) {
    return id.is_number_unsigned() && id.get<std::uint64_t>() <= std::numeric_limits<Token>::max();
  };
  if (!value.is_array() || !std::ranges::all_of(value, is_token_id)) {
    throw_invalid_field(key, "must be a list of token ids, which are non-negative 32-bit integers");
  }
  return value.get<std::vector<Token>>();
}

void reject_unsupported_fields(const JsonFields& fields) {
  static const Json default_values = parse_json(kDefaultValues);
  fields.reject_remaining(default_values);
}

}  // namespace rankwise
