#pragma once

#include <expected>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "chat/chat_template.hpp"
#include "chat/tool_format.hpp"
#include "engine/request.hpp"
#include "generation/generation_request.hpp"
#include "generation/grammar.hpp"
#include "text/tokenizer.hpp"

namespace rankwise {

/// What generation needs of a model besides its weights: the tokenizer, the chat template, stop tokens and limits.
/// Its const methods are thread-safe. A prompt that exceeds the context is a `RequestError` with the code
/// `kContextLengthExceeded`.
class TextProcessor {
 public:
  static constexpr const char* kContextLengthExceeded = "context_length_exceeded";

  /// A model may lack tokenizer.json or a usable chat template; the methods that need them then throw the reason.
  /// `template_source`, if given, replaces the model's chat template, and must be valid.
  TextProcessor(const std::filesystem::path& model_directory, Index vocabulary_size, Index context_length,
                const std::optional<std::string>& template_source = {});
  TextProcessor(const TextProcessor&) = delete;
  TextProcessor& operator=(const TextProcessor&) = delete;

  /// For an engine whose KV cache holds less than the model's context.
  void set_context_length(Index context_length) { context_length_ = context_length; }
  Index get_context_length() const { return context_length_; }

  const Tokenizer& get_tokenizer() const;
  const ChatTemplate& get_chat_template() const;
  /// Returns null if the model has no tokenizer.
  const Tokenizer* find_tokenizer() const { return tokenizer_ ? &*tokenizer_ : nullptr; }
  /// Returns null if the chat template has no known syntax for tool calls. Under a grammar, the markers inside a call
  /// match in any spelling.
  const ToolFormat* find_tool_format(bool is_constrained = false) const {
    const std::optional<ToolFormat>& format = is_constrained ? constrained_tool_format_ : tool_format_;
    return format ? &*format : nullptr;
  }

  /// Both stop tokenizing as soon as the prompt exceeds the context.
  std::vector<Token> encode_text(std::string_view text) const;
  /// In a message, a null value or an empty "tool_calls" is the same as no key.
  std::vector<Token> encode_chat(Json messages, const Json& template_kwargs = {}) const;
  /// Returns the text that `encode_chat` tokenizes.
  QuotingText render_chat(Json messages, const Json& template_kwargs) const;

  /// Returns the engine's task, without callbacks, for sample `sample_index` of any prompt of `request`.
  GenerateTask make_task(const GenerationRequest& request, Index sample_index) const;
  /// Throws if the model cannot run `request`. Otherwise compiles its grammar, if it has prompts and constraints.
  void prepare_request(GenerationRequest& request) const;

 private:
  void validate_request(const GenerationRequest& request) const;
  std::shared_ptr<const Grammar> compile_grammar(const GenerationRequest& request) const;
  std::vector<std::string> list_grammar_token_bytes() const;
  [[noreturn]] void throw_context_error(std::optional<Index> token_count) const;

  std::expected<Tokenizer, std::string> tokenizer_;
  std::expected<ChatTemplate, std::string> chat_template_;
  std::optional<ToolFormat> tool_format_;
  std::optional<ToolFormat> constrained_tool_format_;
  GrammarCompiler grammar_compiler_{[this] { return list_grammar_token_bytes(); }};
  std::vector<Token> stop_tokens_;
  Index vocabulary_size_;
  Index context_length_;
};

}  // namespace rankwise
