#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "rankwise/job.hpp"

namespace rankwise {

using TokenIds = std::vector<std::int32_t>;

enum class Quantization : std::uint8_t { none, fp8, int8, int4 };

struct ModelOptions {
  ComputeOptions compute = {};
  std::string revision = "main";               ///< The branch, tag or commit of a hub id.
  std::optional<std::int64_t> context = {};    ///< The maximum sequence length; by default, the model's.
  std::optional<std::int64_t> kv_memory = {};  ///< The maximum KV cache size per rank, in bytes.
  bool exact = false;                          ///< Bitwise equal results at any rank count and batch size.
  Quantization quantize = Quantization::none;  ///< Quantizes an unquantized model's weights as they load.
  bool fp8_kv_cache = false;                   ///< Halves a 16-bit KV cache.
  bool split_kv_by_sequence = false;           ///< Ranks that share a KV head divide its pages, instead of replicating.
  std::string speculate = "off";               ///< The source of draft tokens: "off", "lookup" or a draft model.
};

struct GenerationOptions {
  std::int64_t max_tokens = 256;
  float temperature = 0;  ///< Zero is greedy.
  int top_k = 0;          ///< Zero is off.
  float top_p = 1;
  std::optional<std::uint64_t> seed = {};  ///< Every prompt's seed; by default, a random one for each.
  /// Streaming callback, called on the root only with a prompt's index and its new text.
  std::function<void(std::size_t, std::string_view)> on_text = {};
  float min_p = 0;
  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  std::vector<std::pair<std::int32_t, float>> logit_bias = {};  ///< Token ids, and what is added to their logits.
  std::vector<std::string> stop = {};                           ///< The text ends before the first of these.
  bool ignore_eos = false;
  /// The prompts come from `encode_chat`, so each result is a reply: it is decoded without its prompt, ends at the
  /// tokenizer's EOS token too, and has its reasoning separated.
  bool is_chat = false;
  std::int64_t min_tokens = 0;   ///< No stop token is sampled, and no stop string matches, within this many tokens.
  TokenIds stop_token_ids = {};  ///< In addition to the model's stop tokens, and even with `ignore_eos`.
  bool include_stop_str_in_output = false;
  bool skip_special_tokens = true;
  /// The number of results for each prompt, each with its own seed. Results and `on_text` are indexed prompt by prompt.
  std::int64_t samples = 1;
  std::optional<int> logprobs = {};         ///< If set, results have logprobs, with this many top tokens, up to 20.
  std::optional<int> prompt_logprobs = {};  ///< The same, for the prompt's tokens.
  // At most one of these four constrains each result's text.
  std::string json_schema = {};  ///< As JSON text.
  std::string regex = {};
  std::vector<std::string> choice = {};
  std::string grammar = {};  ///< EBNF, with a rule named root.
};

struct ChatMessage {
  std::string role;  ///< "system", "user" or "assistant".
  std::string content;
};

/// A token's log-probability, after biases, penalties and a grammar, but before temperature and filters.
struct TokenLogprob {
  double logprob = 0;
  std::vector<std::pair<std::int32_t, double>> top_logprobs;  ///< The most probable tokens, in descending order.
};

struct Generation {
  std::string text;            ///< Empty if the model has no tokenizer.json.
  TokenIds tokens;             ///< The generated tokens, including a final stop token.
  bool stopped = false;        ///< Ended by a stop token or string, not by `max_tokens` or the context length.
  std::string reasoning = {};  ///< Only with `GenerationOptions::is_chat`.
  std::uint64_t seed = 0;      ///< As `GenerationOptions::seed`, it reproduces this result.
  std::vector<TokenLogprob> logprobs = {};  ///< One for each of `tokens`, if requested.
  /// One for each prompt token but the first, if requested. Only a prompt's first sample has them.
  std::vector<TokenLogprob> prompt_logprobs = {};
};

/// A tensor-parallel model with its engine and KV cache. Not thread-safe.
class [[gnu::visibility("default")]] LanguageModel {
 public:
  /// `model` is a Hugging Face model directory, a sharded or converted one, or a hub id.
  LanguageModel(const Job& job, const std::string& model, const ModelOptions& options = {});
  LanguageModel(LanguageModel&&) noexcept;
  LanguageModel& operator=(LanguageModel&&) noexcept;
  ~LanguageModel();

  /// Tokenizes `text`, and adds the tokenizer's special tokens, such as BOS.
  TokenIds encode(std::string_view text) const;
  /// Applies the model's chat template, and returns the prompt for the assistant's next turn.
  TokenIds encode_chat(const std::vector<ChatMessage>& messages) const;

  /// Generates a completion for each prompt, as one batch. Prefixes cached by earlier calls are reused.
  std::vector<Generation> generate(const std::vector<TokenIds>& prompts, const GenerationOptions& options = {});

 private:
  struct Impl;

  std::unique_ptr<Impl> impl_;
};

}  // namespace rankwise
