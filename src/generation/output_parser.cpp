#include "generation/output_parser.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

#include "text/unicode.hpp"

namespace rankwise {
namespace {

/// Removes the characters that `token` was tokenized from, from the start of `source`, and returns their count. They
/// can differ from its decoded text: a tokenizer adds BOS tokens and prefix spaces, strips whitespace, and normalizes.
Index consume_source_text(std::string_view& source, const DecodedToken& token) {
  std::string_view text = token.is_special ? token.bytes : token.text;
  if (text.starts_with(' ') && !source.starts_with(' ')) text.remove_prefix(1);
  if (text.empty()) return 0;
  const std::size_t whitespace_length = std::min(source.size(), source.find_first_not_of(" \t\r\n"));
  std::size_t length = 0;
  if (source.starts_with(text)) {
    length = text.size();
  } else if (source.substr(whitespace_length).starts_with(text)) {
    length = whitespace_length + text.size();
  } else if (!token.is_special) {
    for (Index count = count_characters(text); count > 0 && length < source.size(); --count) {
      length += get_first_character(source.substr(length)).size();
    }
  }
  const Index character_count = count_characters(source.substr(0, length));
  source.remove_prefix(length);
  return character_count;
}

}  // namespace

std::string decode_prompt_suffix(const Tokenizer* tokenizer, std::span<const Token> prompt) {
  constexpr std::size_t kSuffixTokenCount = 16;
  TextStream detokenizer(tokenizer);
  std::string suffix;
  for (const Token token : prompt.last(std::min(prompt.size(), kSuffixTokenCount))) {
    suffix += detokenizer.decode_token(token).bytes;
  }
  return suffix;
}

void ChoiceOutput::append(ChoiceOutput next) {
  text += next.text;
  reasoning += next.reasoning;
  append_tool_calls(tool_calls, std::move(next.tool_calls));
  tokens.append_range(next.tokens);
  logprobs.append_range(next.logprobs | std::views::as_rvalue);
  reasoning_token_count += next.reasoning_token_count;
  finish = next.finish;
  seed = next.seed;
  stats = next.stats;
  prompt_logprobs.append_range(next.prompt_logprobs | std::views::as_rvalue);
}

std::vector<Logprobs> ChoiceOutput::get_logprobs() const {
  const auto get_value = [](const TokenLogprobs& entry) { return entry.logprobs.value_or(Logprobs{}); };
  return {std::from_range, logprobs | std::views::transform(get_value)};
}

OutputParser::OutputParser(const TextProcessor& processor, const GenerationRequest& request, const Prompt& prompt)
    : request_(request),
      tool_format_(processor.find_tool_format(request.is_constrained())),
      detokenizer_(processor.find_tokenizer(),
                   request.is_chat && !request.continues_message ? std::span<const Token>() : prompt.tokens),
      stop_matcher_(request.stop_strings, request.includes_stop_text) {
  if (!request.is_chat) return;
  splitter_.emplace(decode_prompt_suffix(processor.find_tokenizer(), prompt.tokens));
  if (tool_format_ == nullptr || (request.tools.is_null() && !tool_format_->has_channels)) return;
  tool_parser_.emplace(*tool_format_, request.tools, request.allows_parallel_calls, request.continues_message);
}

ChoiceOutput OutputParser::parse_token(Token token, FinishReason finish, std::optional<Logprobs> logprobs) {
  ChoiceOutput output{.tokens = {token}};
  if (logprobs) output.logprobs.push_back({token, text_offset_, std::move(logprobs), detokenizer_});

  const bool was_reasoning = !is_outside_reasoning();
  // By default a stop token adds no text, even if it is not special.
  const bool is_omitted = finish == FinishReason::stop_token && !request_.includes_stop_text;
  const DecodedToken decoded = (is_omitted ? TextStream(detokenizer_).decode_token(token)  //
                                           : detokenizer_.decode_token(token));
  const bool is_grammar_text = request_.is_constrained() && finish != FinishReason::stop_token;
  if (decoded.is_special && tool_parser_ && is_outside_reasoning() && tool_format_->contains_text(decoded.bytes)) {
    append_parts(splitter_->push_special_token(decoded.bytes), output);
    const bool is_marked = !request_.is_constrained() || tool_parser_->is_in_content();
    append_parts(tool_parser_->push(is_marked ? kSpecialTokenPrefix + decoded.bytes : decoded.bytes), output);
  } else if (is_omitted || (decoded.is_special && request_.skips_special_tokens && !is_grammar_text)) {
    append_special_token(decoded.bytes, output);
  } else {
    append_text(decoded.is_special ? decoded.bytes : decoded.text, output);
  }

  output.reasoning_token_count = Index{was_reasoning || !is_outside_reasoning() || !output.reasoning.empty()};
  if (tool_parser_ && tool_parser_->is_done()) finish = FinishReason::stop_token;
  const bool is_final = finish != FinishReason::none;
  if (is_final) append_text(detokenizer_.finish(), output);
  if (is_final && splitter_) append_parts(splitter_->finish(), output);
  if (is_final && tool_parser_) append_parts(tool_parser_->finish(finish == FinishReason::length), output);
  if (++token_count_ <= request_.min_tokens) stop_matcher_.ignore_complete_matches();
  output.text = stop_matcher_.take_text(is_final);
  output.finish = stop_matcher_.has_matched() ? FinishReason::stop_token : finish;
  return output;
}

void OutputParser::append_text(std::string_view text, ChoiceOutput& output) {
  text_offset_ += count_characters(text);
  append_parts(splitter_ ? splitter_->push(text) : ReasoningSplitter::Parts{.answer = std::string(text)}, output);
}

void OutputParser::append_special_token(std::string_view token_text, ChoiceOutput& output) {
  if (splitter_) append_parts(splitter_->push_special_token(token_text), output);
  if (!is_outside_reasoning() || (tool_parser_ && !tool_parser_->is_in_content())) return;
  stop_matcher_.append_special_token(token_text);
}

void OutputParser::append_parts(const ReasoningSplitter::Parts& parts, ChoiceOutput& output) {
  output.reasoning += parts.reasoning;
  if (tool_parser_) {
    append_parts(tool_parser_->push(parts.answer), output);
  } else {
    stop_matcher_.append_text(parts.answer);
  }
}

void OutputParser::append_parts(ToolCallParser::Parts parts, ChoiceOutput& output) {
  output.reasoning += parts.reasoning;
  append_tool_calls(output.tool_calls, std::move(parts.calls));
  stop_matcher_.append_text(parts.content);
}

ChoiceOutput parse_prompt(const Tokenizer* tokenizer, const Prompt& prompt,
                          std::optional<std::vector<Logprobs>> logprobs) {
  ChoiceOutput output{.text = prompt.text.value_or(""), .tokens = prompt.tokens};
  if (logprobs) output.logprobs.reserve(prompt.tokens.size());
  std::string_view source = prompt.text ? *prompt.text : std::string_view();
  TextStream detokenizer(tokenizer);
  Index text_offset = 0;
  for (const auto [index, token] : std::views::enumerate(prompt.tokens)) {
    if (logprobs) {
      output.logprobs.push_back({token, text_offset, std::nullopt, detokenizer});
      if (index > 0) output.logprobs.back().logprobs = std::move(logprobs->at(index - 1));
    }
    const DecodedToken decoded = detokenizer.decode_token(token);
    text_offset += prompt.text ? consume_source_text(source, decoded) : count_characters(decoded.text);
    if (!prompt.text) output.text += decoded.text;
  }
  return output;
}

}  // namespace rankwise
