#include "generation/text_processor.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

#include "chat/reasoning.hpp"
#include "generation/json_fields.hpp"
#include "generation/request_error.hpp"
#include "generation/structural_tag.hpp"
#include "loader/config.hpp"
#include "text/unicode.hpp"

namespace rankwise {
namespace {

constexpr std::size_t kMaxStopStrings = 16;
constexpr std::size_t kMaxStopTokens = 256;
constexpr std::size_t kMaxStopStringBytes = 256;

template <class Component>
std::expected<Component, std::string> try_load_component(const auto&... arguments) try {
  return Component(arguments...);
} catch (const Error& error) {
  return std::unexpected(error.what());
}

template <class Component>
const Component& get_component(const std::expected<Component, std::string>& component) {
  if (!component) throw Error(component.error());
  return *component;
}

/// Clients send back a past reply with all its optional keys, but templates test whether a key is present.
void remove_empty_fields(Json& message) {
  if (!message.is_object()) return;
  Json::object_t fields;
  fields.reserve(message.size());
  for (auto& [key, value] : message.get_ref<Json::object_t&>()) {
    const bool is_empty = value.is_null() || (key == "tool_calls" && value.empty());
    if (!is_empty || key == "content") fields.emplace_back(key, std::move(value));
  }
  message = std::move(fields);
  // A reply that ended in its reasoning has no content.
  const bool is_plain_reply = message.value("role", Json()) == "assistant" && !message.contains("tool_calls");
  if (is_plain_reply && message["content"].is_null()) message["content"] = "";
}

/// OpenAI's arguments are JSON text, but templates expect an object, and a string for absent content.
void convert_tool_calls(Json& message) {
  if (!message.contains("tool_calls") || !message["tool_calls"].is_array()) return;
  if (message["content"].is_null()) message["content"] = "";
  for (Json& call : message["tool_calls"]) {
    if (!call.contains("function") || !call["function"].is_object()) continue;
    Json& arguments = call["function"]["arguments"];
    if (arguments.is_null() || arguments == Json("")) arguments = Json::object();
    if (!arguments.is_string()) continue;
    try {
      arguments = parse_json(arguments.get_ref<const std::string&>());
    } catch (const Error&) {
      continue;  // A model's malformed or truncated arguments remain text.
    }
  }
}

}  // namespace

TextProcessor::TextProcessor(const std::filesystem::path& model_directory, Index vocabulary_size, Index context_length,
                             const std::optional<std::string>& template_source)
    : tokenizer_(try_load_component<Tokenizer>(model_directory)),
      chat_template_(try_load_component<ChatTemplate>(model_directory, template_source)),
      stop_tokens_(read_stop_tokens(model_directory)),
      vocabulary_size_(vocabulary_size),
      context_length_(context_length) {
  // A tokenizer that exists but cannot be loaded is an error, even for a prompt of token ids.
  if (std::filesystem::exists(model_directory / "tokenizer.json")) get_tokenizer();
  if (template_source) get_chat_template();
  if (!tokenizer_ || !chat_template_) return;
  if (const ToolFormat* format = rankwise::find_tool_format(chat_template_->get_source(true))) {
    tool_format_ = format->mark_special_tokens(*tokenizer_);
    constrained_tool_format_ = format->mark_special_tokens(*tokenizer_, true);
  }
}

const Tokenizer& TextProcessor::get_tokenizer() const { return get_component(tokenizer_); }
const ChatTemplate& TextProcessor::get_chat_template() const { return get_component(chat_template_); }

std::vector<Token> TextProcessor::encode_text(std::string_view text) const try {
  return get_tokenizer().encode(text, true, context_length_);
} catch (const TokenLimitError&) {
  throw_context_error(std::nullopt);
}

std::vector<Token> TextProcessor::encode_chat(Json messages, const Json& template_kwargs) const try {
  return get_tokenizer().encode(render_chat(std::move(messages), template_kwargs), context_length_);
} catch (const TokenLimitError&) {
  throw_context_error(std::nullopt);
}

QuotingText TextProcessor::render_chat(Json messages, const Json& template_kwargs) const {
  const ChatTemplate& chat_template = get_chat_template();
  if (messages.is_array()) {
    std::ranges::for_each(messages, remove_empty_fields);
    // DeepSeek's templates concatenate the arguments, so they take OpenAI's form as it is.
    const bool concatenates_arguments = chat_template.get_source(true).contains("['arguments'] + ");
    if (!concatenates_arguments) std::ranges::for_each(messages, convert_tool_calls);
  }
  return chat_template.render(messages, template_kwargs);
}

GenerateTask TextProcessor::make_task(const GenerationRequest& request, Index sample_index) const {
  // The engine samples at least one token.
  GenerateTask task{.max_tokens = request.max_tokens == 0 ? 1 : request.max_tokens,
                    .sampling = resolve_sampling(request.sampling),
                    .stop_tokens = request.stop_tokens};
  task.min_tokens = request.min_tokens;
  task.sampling.biases = request.logit_bias;
  // A prompt's first choice uses the seed itself, so that its result does not depend on the other choices or prompts.
  if (sample_index > 0) task.sampling.seed = generate_random_bits(task.sampling.seed, sample_index) & kMaxGeneratedSeed;
  if (!request.ignore_eos) {
    task.stop_tokens.append_range(stop_tokens_);
    const std::optional<Token> eos_token = request.is_chat && tokenizer_ ? tokenizer_->get_eos_token() : std::nullopt;
    if (eos_token) task.stop_tokens.push_back(*eos_token);
  }
  // A prompt's choices share its logprobs, so only the first computes them.
  const bool scores_prompt = request.needs_prompt_logprobs() && sample_index == 0;
  if (request.top_logprob_count || scores_prompt) task.logprobs = {request.get_max_top_logprob_count(), scores_prompt};
  return task;
}

void TextProcessor::prepare_request(GenerationRequest& request) const {
  validate_request(request);
  if (request.is_constrained() && !request.prompts.empty()) request.grammar = compile_grammar(request);
}

std::shared_ptr<const Grammar> TextProcessor::compile_grammar(const GenerationRequest& request) const {
  const auto compile = [&](bool enforces_all_tools) {
    return grammar_compiler_.compile_grammar(serialize_json(make_structural_tag(request, *this, enforces_all_tools)));
  };
  // A forced call follows its schema even if the tool is not strict, unless no grammar can express that schema.
  if (request.call_constraint == CallConstraint::required) {
    try {
      return compile(true);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next attempt reports an error that remains.
    }
  }
  try {
    return compile(false);
  } catch (const Error& error) {
    throw_invalid_field(request.output_format ? request.output_format->parameter : "tools",
                        fmt::format("cannot be compiled to a grammar: {}", error.what()));
  }
}

/// A grammar produces no special token but the markers of reasoning and of tool calls.
std::vector<std::string> TextProcessor::list_grammar_token_bytes() const {
  const std::vector tokens(std::from_range, std::views::iota(Token{0}, static_cast<Token>(vocabulary_size_)));
  TextStream detokenizer(get_tokenizer(), tokens);  // After a prompt, a token keeps its leading space.
  std::vector<std::string> token_bytes;
  for (const Token token : tokens) {
    DecodedToken decoded = detokenizer.decode_token(token);
    const bool is_allowed = !decoded.is_special || is_reasoning_token(decoded.bytes) ||
                            (tool_format_ && tool_format_->contains_text(decoded.bytes));
    token_bytes.push_back(is_allowed ? std::move(decoded.bytes) : std::string());
  }
  return token_bytes;
}

void TextProcessor::validate_request(const GenerationRequest& request) const {
  const auto is_invalid = [](const std::string& text) {
    return text.size() > kMaxStopStringBytes || get_valid_utf8_length(text) < text.size();
  };
  if (request.stop_strings.size() > kMaxStopStrings || std::ranges::any_of(request.stop_strings, is_invalid)) {
    throw RequestError(fmt::format("'stop' must be at most {} UTF-8 strings of at most {} bytes", kMaxStopStrings,
                                   kMaxStopStringBytes),
                       "stop");
  }
  require(request.stop_strings.empty() || tokenizer_.has_value(), "stop strings need the model's tokenizer.json");

  const auto is_out_of_range = [&](Token token) { return token < 0 || token >= vocabulary_size_; };
  if (request.stop_tokens.size() > kMaxStopTokens || std::ranges::any_of(request.stop_tokens, is_out_of_range)) {
    throw_invalid_field("stop_token_ids",
                        fmt::format("must be at most {} ids from 0 to {}", kMaxStopTokens, vocabulary_size_ - 1));
  }
  if (request.min_tokens < 0 || request.min_tokens > std::max<Index>(request.max_tokens, 0)) {
    throw_invalid_field("min_tokens", fmt::format("must be from 0 to max_tokens={}", request.max_tokens));
  }
  for (const int count : {request.top_logprob_count.value_or(0), request.prompt_top_logprob_count.value_or(0)}) {
    require(count >= 0 && count <= kMaxTopLogprobs, "the number of top logprobs must be from 0 to {}, not {}",
            kMaxTopLogprobs, count);
  }

  const GenerateTask task = make_task(request, 0);
  task.sampling.validate(vocabulary_size_);
  if (request.is_constrained()) {
    constexpr std::string_view kRequirement = "cannot be used with a grammar, which decides where the text ends";
    if (request.ignore_eos) throw_invalid_field("ignore_eos", kRequirement);
    if (request.min_tokens > 0) throw_invalid_field("min_tokens", kRequirement);
    require(!task.stop_tokens.empty(), "a grammar needs a stop token, but the model has none; give 'stop_token_ids'");
  }
  for (const Prompt& prompt : request.prompts) {
    if (std::ssize(prompt.tokens) > context_length_) throw_context_error(std::ssize(prompt.tokens));
    Request{prompt.tokens, task}.validate(vocabulary_size_, context_length_);
  }
}

/// Clients such as LiteLLM recognize this error by its first words.
void TextProcessor::throw_context_error(std::optional<Index> token_count) const {
  throw RequestError(fmt::format("this model's maximum context length is {} tokens, but the prompt has {}; shorten it, "
                                 "or raise --max-context or --kv-memory if either is set",
                                 context_length_, token_count ? std::to_string(*token_count) : "more"),
                     {}, kContextLengthExceeded);
}

}  // namespace rankwise
