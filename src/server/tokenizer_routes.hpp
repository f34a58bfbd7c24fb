#pragma once

// vLLM's /tokenize and /detokenize. Each function returns the response's body.

#include <string>

#include "generation/json_fields.hpp"
#include "generation/text_processor.hpp"
#include "server/memory_budget.hpp"

namespace rankwise::server {

/// Unlike a prompt, the text may exceed the context, so that a client can count or truncate it.
std::string tokenize_request(JsonFields& fields, const TextProcessor& processor);

/// Special tokens have their text. `reservation` grows with the result.
std::string detokenize_request(JsonFields& fields, const TextProcessor& processor, MemoryReservation& reservation);

}  // namespace rankwise::server
