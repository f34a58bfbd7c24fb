#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "core/json.hpp"

namespace rankwise {

/// A model's tokenizer_config.json, interpreted as transformers 5's AutoTokenizer does. The file is optional.
class TokenizerConfig {
 public:
  /// If the config has no "added_tokens_decoder", the legacy special_tokens_map.json and added_tokens.json apply too.
  explicit TokenizerConfig(std::filesystem::path model_directory);

  const Json& get_json() const { return config_; }
  /// Returns the text of each named special token, by keys such as "eos_token".
  std::map<std::string, std::string> get_special_tokens() const;
  /// Returns true if the text of a special token is tokenized as ordinary text.
  bool splits_special_tokens() const;

  /// Overrides the added tokens and components of a parsed tokenizer.json.
  void apply_to(Json& tokenizer) const;

 private:
  Json get_value(const char* key) const { return config_.value(key, Json()); }
  Json get_named_entries() const;
  std::string get_model_type() const;
  std::string get_effective_class() const;
  std::map<Index, Json> read_added_token_entries(const Json& added_tokens) const;
  void merge_added_tokens(Json& added_tokens, const Json& default_pad_token) const;
  void rebuild_llama_components(Json& tokenizer) const;

  std::filesystem::path model_directory_;
  Json config_;
};

}  // namespace rankwise
