#include "server/tokenizer_routes.hpp"

#include <fmt/ranges.h>

#include <utility>

#include "generation/chat_json.hpp"
#include "generation/request_json.hpp"

namespace rankwise::server {

std::string tokenize_request(JsonFields& fields, const TextProcessor& processor) {
  std::vector<Token> tokens;
  if (fields.has_value("messages")) {
    ChatInput input = read_chat_input(fields, processor);
    fields.discard_if_equal("add_special_tokens", false);
    reject_unsupported_fields(fields);
    tokens = processor.get_tokenizer().encode(processor.render_chat(std::move(input.messages), input.template_kwargs));
  } else {
    const Json prompt = fields.take_verbatim("prompt");
    if (!prompt.is_string()) throw_invalid_field("prompt", "must be a string, unless there are 'messages'");
    const bool adds_special_tokens = fields.take_boolean("add_special_tokens").value_or(true);
    reject_unsupported_fields(fields);
    tokens = processor.get_tokenizer().encode(prompt.get_ref<const std::string&>(), adds_special_tokens);
  }
  return fmt::format(R"({{"count":{},"max_model_len":{},"tokens":[{}]}})", tokens.size(),
                     processor.get_context_length(), fmt::join(tokens, ","));
}

std::string detokenize_request(JsonFields& fields, const TextProcessor& processor, MemoryReservation& reservation) {
  constexpr Index kBytesPerTextByte = 8;  // The text, its JSON form with escapes, and their growth.
  const std::vector<Token> tokens = read_token_ids(fields.take_verbatim("tokens"), "tokens");
  reject_unsupported_fields(fields);
  TextStream detokenizer(&processor.get_tokenizer());
  std::string text;
  for (const Token token : tokens) {
    const DecodedToken decoded = detokenizer.decode_token(token);
    text += decoded.is_special ? decoded.bytes : decoded.text;
    reservation.resize(std::ssize(text) * kBytesPerTextByte);
  }
  return serialize_json({{"prompt", text + detokenizer.finish()}});
}

}  // namespace rankwise::server
