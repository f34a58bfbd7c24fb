#pragma once

// Kimi K2's tokenizer: a tiktoken.model, and a Python class that fixes everything else.

#include <string_view>

#include "text/bpe.hpp"
#include "text/tokenizer_config.hpp"

namespace rankwise {

inline constexpr const char* kTiktokenFile = "tiktoken.model";

struct TiktokenModel {
  Bpe model;
  Token token_count = 0;
  Json components;  ///< The sections of an equivalent tokenizer.json, except "model".
};

/// Each line of `text` is a token's bytes in base64, a space, and its id, which is also the rank of its merges.
TiktokenModel parse_tiktoken_model(std::string_view text, const TokenizerConfig& config);

}  // namespace rankwise
