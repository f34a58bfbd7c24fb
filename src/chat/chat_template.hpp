#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/json.hpp"
#include "text/tokenizer.hpp"

namespace rankwise {

/// Converts messages to a prompt, as transformers' `apply_chat_template` does. Thread-safe.
class ChatTemplate {
 public:
  /// Reads chat_template.jinja, or else tokenizer_config.json. Throws if neither has a template.
  /// `source`, if given, replaces the model's templates.
  explicit ChatTemplate(const std::filesystem::path& directory, const std::optional<std::string>& source = {});

  /// Returns the source of the template that a conversation with or without tools uses.
  const std::string& get_source(bool has_tools) const;

  /// Returns the prompt for the assistant's next turn. `messages` is OpenAI's list, and `template_kwargs` is null or
  /// an object of variables. Special tokens come only from the template and from system messages: elsewhere their
  /// text is ordinary text. Throws `Error` if the messages are malformed or the template rejects them, and
  /// `TokenLimitError` if the prompt exceeds `max_token_count`. The template sees keys in their order here.
  std::vector<Token> encode(const Tokenizer& tokenizer, const Json& messages, const Json& template_kwargs = {},
                            Index max_token_count = kNoTokenLimit) const;

  /// Returns the text that `encode` tokenizes. With "continue_final_message" in `template_kwargs`, it ends inside the
  /// last message.
  QuotingText render(const Json& messages, const Json& template_kwargs = {}) const;

 private:
  struct Impl;

  std::shared_ptr<const Impl> impl_;
};

}  // namespace rankwise
