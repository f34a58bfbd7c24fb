#include "text/tokenizer_config.hpp"

#include <algorithm>
#include <array>
#include <optional>
#include <set>
#include <utility>

#include "core/error.hpp"
#include "core/parsing.hpp"

namespace rankwise {
namespace {

namespace fs = std::filesystem;

constexpr const char* kAddedTokensKey = "added_tokens_decoder";

/// transformers adds missing tokens in this order, which determines their ids.
constexpr std::array kStandardTokenNames{"bos_token", "eos_token", "unk_token", "sep_token",
                                         "pad_token", "cls_token", "mask_token"};

/// For these model types, AutoTokenizer ignores "tokenizer_class".
constexpr std::array kTypesIgnoringClass{"glm4_moe", "gpt_bigcode", "granitemoe", "minimax_m2", "ministral3",
                                         "mistral",  "mistral3",    "mixtral",    "olmo2",      "phi3",
                                         "qwen2",    "qwen3_5",     "qwen3_5_moe"};

/// Mistral's own split pattern, which the tokenizer.json of Mistral Small 3.1 lacks.
constexpr std::string_view kTekkenSplitPattern =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|)"
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|)"
    R"(\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

Json read_optional_json(const fs::path& path) { return fs::exists(path) ? read_json(path) : Json::object(); }

/// A token entry is its text, or an object with "content" and flags. Returns "" for anything else.
std::string get_token_text(const Json& entry) {
  const Json& text = entry.contains("content") ? entry["content"] : entry;
  return text.is_string() ? text.get<std::string>() : "";
}

/// Converts a token entry to an element of tokenizer.json's "added_tokens".
Json make_added_token(const Json& entry, bool force_special) {
  const auto get_flag = [&](const char* key, bool fallback) {
    return entry.contains(key) && entry[key].is_boolean() ? entry[key].get<bool>() : fallback;
  };
  const bool special = force_special || get_flag("special", false);
  Json token{
      {"content", get_token_text(entry)}, {"special", special}, {"normalized", get_flag("normalized", !special)}};
  for (const char* key : {"single_word", "lstrip", "rstrip"}) token[key] = get_flag(key, false);
  return token;
}

bool has_byte_level_component(const Json& tokenizer) {
  return std::ranges::any_of(std::array{"pre_tokenizer", "decoder"}, [&](const char* key) {
    return serialize_json(tokenizer.value(key, Json())).contains(R"("type":"ByteLevel")");
  });
}

}  // namespace

TokenizerConfig::TokenizerConfig(fs::path model_directory)
    : model_directory_(std::move(model_directory)),
      config_(read_optional_json(model_directory_ / "tokenizer_config.json")) {
  if (const Json entries = get_value("additional_special_tokens"); get_value("extra_special_tokens").empty()) {
    config_["extra_special_tokens"] = entries;
  }
  if (!config_.contains(kAddedTokensKey)) {
    config_.update(read_optional_json(model_directory_ / "special_tokens_map.json"));
  }
  const Json added_tokens = get_value(kAddedTokensKey);
  for (const auto& [id, entry] : added_tokens.items()) {
    require(parse_number<Index>(id) && entry.contains("content") && entry["content"].is_string(),
            R"({}: "{}" must map token ids to objects with "content", got {:.40?}: {:.80})",
            (model_directory_ / "tokenizer_config.json").string(), kAddedTokensKey, id, serialize_json(entry));
  }
}

std::map<std::string, std::string> TokenizerConfig::get_special_tokens() const {
  const Json entries = get_named_entries();
  std::map<std::string, std::string> tokens;
  for (const auto& [name, entry] : entries.items()) tokens[name] = get_token_text(entry);
  return tokens;
}

bool TokenizerConfig::splits_special_tokens() const { return get_value("split_special_tokens") == true; }

void TokenizerConfig::apply_to(Json& tokenizer) const {
  const Json padding = tokenizer.value("padding", Json());
  merge_added_tokens(tokenizer["added_tokens"], padding.contains("pad_token") ? padding["pad_token"] : Json());
  const Json::json_pointer split_pattern("/pre_tokenizer/pretokenizers/0/pattern");
  if (get_value("fix_mistral_regex") == true && get_model_type().starts_with("mistral") &&
      tokenizer.contains(split_pattern)) {
    tokenizer[split_pattern] = {{"Regex", kTekkenSplitPattern}};
  }
  const std::string tokenizer_class = get_effective_class();
  if (tokenizer_class == "LlamaTokenizer" && !has_byte_level_component(tokenizer)) rebuild_llama_components(tokenizer);
  if (tokenizer_class == "GPT2Tokenizer" || tokenizer_class == "GPTNeoXTokenizer") {
    Json& pre_tokenizer = tokenizer["pre_tokenizer"];
    if (pre_tokenizer.contains("add_prefix_space")) {
      pre_tokenizer["add_prefix_space"] = get_value("add_prefix_space") == true;
    }
  }
}

Json TokenizerConfig::get_named_entries() const {
  Json entries = Json::object();
  for (const auto& [name, entry] : config_.items()) {
    if (name.ends_with("_token") && (entry.is_string() || !get_token_text(entry).empty())) entries[name] = entry;
  }
  if (const Json extra_entries = get_value("extra_special_tokens"); extra_entries.is_object()) {
    entries.update(extra_entries);
  }
  return entries;
}

std::string TokenizerConfig::get_model_type() const {
  Json model_config = read_optional_json(model_directory_ / "config.json");
  const Json variant = model_config["attention_variant"];  // A converted model keeps its family's tokenization.
  const Json model_type = variant.contains("family") ? variant["family"] : model_config["model_type"];
  return model_type.is_string() ? model_type.get<std::string>() : "";
}

/// Returns "tokenizer_class" without its "Fast" suffix, or "" where tokenizer.json's components apply unchanged.
std::string TokenizerConfig::get_effective_class() const {
  if (!get_value("tokenizer_class").is_string() || std::ranges::contains(kTypesIgnoringClass, get_model_type()))
    return "";
  std::string name = get_value("tokenizer_class");
  if (name.ends_with("Fast")) name.erase(name.rfind("Fast"));
  return name;
}

/// Returns the entries of "added_tokens_decoder" by id. Without that key, returns those of added_tokens.json whose ids
/// are not in `added_tokens`, the list in tokenizer.json.
std::map<Index, Json> TokenizerConfig::read_added_token_entries(const Json& added_tokens) const {
  std::map<Index, Json> entries;
  if (config_.contains(kAddedTokensKey)) {
    for (const auto& [id, entry] : config_[kAddedTokensKey].items()) entries[std::stoll(id)] = entry;
    return entries;
  }

  std::set<std::string> special_texts;
  for (const char* name : kStandardTokenNames) special_texts.insert(get_token_text(get_value(name)));
  for (const Json& entry : get_value("extra_special_tokens")) special_texts.insert(get_token_text(entry));
  const fs::path path = model_directory_ / "added_tokens.json";
  const Json ids = read_optional_json(path);
  for (const auto& [text, id] : ids.items()) {
    require(id.is_number_unsigned(), "{} must map token texts to ids, got {:.40?}: {:.40}", path.string(), text,
            serialize_json(id));
    entries[id.get<Index>()] = {{"content", text}, {"special", special_texts.contains(text)}};
  }
  for (const Json& token : added_tokens) entries.erase(token.value("id", Index{-1}));
  return entries;
}

void TokenizerConfig::merge_added_tokens(Json& added_tokens, const Json& default_pad_token) const {
  std::map<std::string, std::size_t> indices;
  for (std::size_t i = 0; i < added_tokens.size(); ++i) indices[get_token_text(added_tokens.at(i))] = i;
  // Assigning to the index past the end appends.
  const auto find_or_append = [&](const Json& entry) -> Json& {
    return added_tokens[indices.try_emplace(get_token_text(entry), added_tokens.size()).first->second];
  };

  // These entries override tokenizer.json's flags, and are appended in the order of their ids.
  for (const auto& [id, entry] : read_added_token_entries(added_tokens)) {
    Json& token = find_or_append(entry);
    token = make_added_token(entry, token["special"] == true);
  }

  const auto add_special_token = [&](const Json& entry) {
    if (Json& token = find_or_append(entry); token.is_null()) token = make_added_token(entry, true);
  };
  Json named_entries = get_named_entries();
  if (!config_.contains("pad_token")) named_entries["pad_token"] = default_pad_token;
  for (const char* name : kStandardTokenNames) add_special_token(named_entries.value(name, Json()));
  for (const Json& entry : named_entries) {
    add_special_token(entry);
    find_or_append(entry)["special"] = true;
  }
  const Json extra_entries = get_value("extra_special_tokens");
  for (const Json& entry : extra_entries.empty() ? get_value("additional_special_tokens") : extra_entries) {
    add_special_token(entry);
  }
}

/// LlamaTokenizer keeps only the vocabulary, merges and post-processor of tokenizer.json. With "legacy" it prepends a
/// space after every added token, and otherwise only at the start of the text.
void TokenizerConfig::rebuild_llama_components(Json& tokenizer) const {
  const bool adds_prefix_space = get_value("add_prefix_space") != false;
  const char* const scheme = get_value("legacy") == true ? "always" : "first";
  tokenizer["normalizer"] = nullptr;
  tokenizer["pre_tokenizer"] = {{"type", "Metaspace"},
                                {"replacement", "▁"},
                                {"prepend_scheme", adds_prefix_space ? scheme : "never"},
                                {"split", false}};
  tokenizer["decoder"] = Json::parse(R"({"type": "Sequence", "decoders": [
      {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"}]})");
  if (adds_prefix_space) {
    tokenizer["decoder"]["decoders"].push_back({{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}});
  }
}

}  // namespace rankwise
