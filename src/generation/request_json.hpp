#pragma once

// Requests in OpenAI's JSON form, as the server's bodies and the rows of a JSONL file have them.

#include <vector>

#include "generation/json_fields.hpp"
#include "generation/text_processor.hpp"

namespace rankwise {

/// Reads the fields that completion and chat requests share. `defaults` gives the values of absent ones, and `is_chat`.
/// `max_choice_count` bounds "n".
GenerationRequest read_generation_params(JsonFields& fields, GenerationRequest defaults, Index max_choice_count);

/// Reads "prompt" or, for a chat, the fields of `read_chat_input`, into `request`. Before it tokenizes them, it rejects
/// any field that is unread and not at its default. `max_choice_count` bounds "n" times the number of prompts.
void read_prompts(JsonFields& fields, GenerationRequest& request, const TextProcessor& processor,
                  Index max_choice_count);

/// Reads `value`, a list of token ids. `key` names its field in errors.
std::vector<Token> read_token_ids(const Json& value, std::string_view key);

/// Rejects any unread field, unless it is an unimplemented OpenAI or vLLM parameter at its default value.
void reject_unsupported_fields(const JsonFields& fields);

}  // namespace rankwise
