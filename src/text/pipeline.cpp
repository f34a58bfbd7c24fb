#include "text/pipeline.hpp"

#include <algorithm>
#include <utility>

#include "core/error.hpp"
#include "core/files.hpp"
#include "core/json.hpp"
#include "text/components.hpp"
#include "text/tiktoken.hpp"
#include "text/tokenizer_config.hpp"

namespace rankwise {
namespace {

/// Extracts the vocabulary and the merges in a parser callback. A JSON tree of them would double the load time.
class ModelTables {
 public:
  std::vector<std::string> token_texts;
  std::vector<std::string> merges;  ///< Alternating left and right token texts.
  Token token_count = 0;

  /// Returns true if the parser should keep `item`. Sections are at depth 1, and the model's fields at depth 2.
  bool filter(int depth, Json::parse_event_t event, Json& item) {
    using enum Json::parse_event_t;
    require(depth <= kMaxJsonDepth, "it is nested over {} deep", kMaxJsonDepth);
    if (event == key && depth == 1) in_model_ = item == "model";
    if (event == key && depth <= 2) field_ = in_model_ ? item.get<std::string>() : "";
    if (depth <= 2) return true;
    if (field_ == kVocabularyKey && depth == 3) {
      if (event == key) token_text_ = std::move(item.get_ref<std::string&>());
      if (event == value) add_token(item);
      return false;
    }
    if (field_ != kMergesKey) return true;
    if (event == value) add_merge(item.get_ref<std::string&>(), depth == 3);
    if (event == array_start && depth == 3) pair_start_ = merges.size();
    if (event == array_end) require(merges.size() == pair_start_ + 2, "merge {} is not a pair", pair_start_ / 2);
    return event == array_start && depth == 3;
  }

 private:
  static constexpr std::string_view kVocabularyKey = "vocab";
  static constexpr std::string_view kMergesKey = "merges";
  static constexpr std::uint64_t kMaxTokenCount = 1 << 22;

  void add_token(const Json& id) {
    if (!id.is_number_unsigned() || id.get<std::uint64_t>() >= kMaxTokenCount) {
      fail("the id {} of {:?} is not an integer below {}", id.dump(), token_text_, kMaxTokenCount);
    }
    const auto token = id.get<std::size_t>();
    token_texts.resize(std::max(token_texts.size(), token + 1));
    require(token_texts[token].empty(), "{:?} and {:?} share the id {}", token_texts[token], token_text_, token);
    token_texts[token] = std::move(token_text_);
    ++token_count;
  }

  /// A merge is written either as "left right" or as ["left", "right"].
  void add_merge(std::string& text, bool is_joined_pair) {
    if (!is_joined_pair) return merges.push_back(std::move(text));
    if (text.starts_with("#version")) return;
    require(std::ranges::count(text, ' ') == 1, "the merge {:?} is not a pair", text);
    merges.push_back(text.substr(0, text.find(' ')));
    merges.push_back(text.substr(text.find(' ') + 1));
  }

  bool in_model_ = false;
  std::string field_;
  std::string token_text_;
  std::size_t pair_start_ = 0;
};

const Json& get_field(const Json& object, const char* key) {
  static const Json null;
  return object.contains(key) ? object[key] : null;
}

/// Throws if the setting `key` is enabled.
void reject_if_enabled(const Json& object, const char* key) {
  const Json& value = get_field(object, key);
  if (value.is_null() || value == 0 || value == Json("")) return;
  fail("the setting \"{}\": {} is not supported; set it to null to disable it", key, value.dump());
}

Bpe read_model(const Json& model, ModelTables& tables) {
  const std::string type = model.value("type", model.contains("merges") ? "BPE" : "without merges");
  require(type == "BPE", "the model {} is not supported, only BPE", type);
  require(tables.token_count > 0, "the vocabulary is empty");
  require(tables.merges.size() % 2 == 0, "a merge is not a pair");
  for (const char* key : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) reject_if_enabled(model, key);
  const auto get_flag = [&](const char* key) { return !get_field(model, key).is_null() && model[key].get<bool>(); };
  Bpe::Options options{.fuse_unknown = get_flag("fuse_unk"),
                       .byte_fallback = get_flag("byte_fallback"),
                       .ignore_merges = get_flag("ignore_merges")};
  if (const Json& unknown = get_field(model, "unk_token"); !unknown.is_null()) {
    options.unknown_token = unknown.get<std::string>();
  }
  return {Vocabulary(std::move(tables.token_texts)), tables.merges, options};
}

/// As in the `tokenizers` package, an added token keeps its id in the vocabulary or takes the next one after it.
void add_tokens(const Json& entries, Token next_token, const TokenizerConfig& config, TextPipeline& pipeline) {
  const std::string eos_text = config.get_special_tokens()["eos_token"];
  std::unordered_map<std::string, Token> token_ids;
  for (const Json& entry : entries) {
    const std::string content = entry.at("content");
    if (content.empty()) continue;
    Token& token = token_ids.try_emplace(content, pipeline.model.get_vocabulary().find(content)).first->second;
    if (token == kNoToken) token = next_token++;
    if (content == eos_text) pipeline.eos_token = token;
    const bool normalized = entry.at("normalized");
    AddedToken added{.content = normalized ? pipeline.apply_normalizers(content) : content,
                     .token = token,
                     .single_word = entry.at("single_word"),
                     .strip_left = entry.at("lstrip"),
                     .strip_right = entry.at("rstrip"),
                     .special = entry.at("special")};
    pipeline.added_token_texts[added.token] = added.special ? "" : added.content;
    if (added.special) pipeline.special_token_texts[token] = content;
    if (added.special && config.splits_special_tokens()) continue;
    AddedTokens& matcher = normalized ? pipeline.normalized_tokens : pipeline.raw_tokens;
    matcher.add(std::move(added));
  }
}

/// `file` has the sections of tokenizer.json other than the model.
TextPipeline make_pipeline(Bpe model, Token token_count, Json file, const TokenizerConfig& config) {
  // "truncation" and "padding" are ignored, because transformers resets both on every call.
  config.apply_to(file);
  TextPipeline pipeline{.normalizers = read_normalizers(get_field(file, "normalizer")),
                        .pre_tokenizers = read_pre_tokenizers(get_field(file, "pre_tokenizer")),
                        .model = std::move(model),
                        .frame = read_post_processors(get_field(file, "post_processor")),
                        .decoders = read_decoders(get_field(file, "decoder"))};
  add_tokens(get_field(file, "added_tokens"), token_count, config, pipeline);
  return pipeline;
}

TextPipeline parse_tokenizer_json(const std::string& text, const TokenizerConfig& config) {
  ModelTables tables;
  Json file = Json::parse(text, std::bind_front(&ModelTables::filter, &tables));
  Bpe model = read_model(file.at("model"), tables);
  return make_pipeline(std::move(model), tables.token_count, std::move(file), config);
}

}  // namespace

TextPipeline read_pipeline(const std::filesystem::path& path) {
  const std::string text = read_file(path);
  reject_lfs_pointer(path, text);
  const TokenizerConfig config(path.parent_path());
  try {
    if (path.filename() != kTiktokenFile) return parse_tokenizer_json(text, config);
    TiktokenModel tiktoken = parse_tiktoken_model(text, config);
    return make_pipeline(std::move(tiktoken.model), tiktoken.token_count, std::move(tiktoken.components), config);
  } catch (const Json::exception& error) {
    fail("{} is damaged; copy or download it again: {}", path.string(), error.what());
  } catch (const Error& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

}  // namespace rankwise
