#include "generation/draft_spec.hpp"

#include <algorithm>
#include <string>
#include <string_view>

#include "core/error.hpp"
#include "core/files.hpp"
#include "engine/speculation/draft_model.hpp"
#include "models/registry.hpp"
#include "text/tokenizer.hpp"

namespace rankwise {
namespace {

/// Embedding tables are padded to a multiple of this.
constexpr Index kVocabularyPadding = 64;

[[noreturn]] void throw_vocabulary_mismatch(std::string_view difference) {
  fail("--speculate: vocabulary mismatch: {}; use a draft model with the same tokenizer, or lookup", difference);
}

/// Returns an empty string for an unused id.
std::string get_token_bytes(const Tokenizer& tokenizer, const ModelVocabulary& vocabulary, Token token) {
  return token < vocabulary.size ? TextStream(&tokenizer).decode_token(token).bytes : std::string();
}

/// Throws unless each id is the same token in both. The sizes may differ only in padding, as Qwen2.5's models do.
void require_same_vocabulary(const ModelVocabulary& target, const ModelVocabulary& draft) {
  const std::filesystem::path target_file = target.model_directory / "tokenizer.json";
  const std::filesystem::path draft_file = draft.model_directory / "tokenizer.json";
  const bool has_tokenizers = std::filesystem::exists(target_file) && std::filesystem::exists(draft_file);
  const bool may_be_padded =
      has_tokenizers && target.size % kVocabularyPadding == 0 && draft.size % kVocabularyPadding == 0;
  if (target.size != draft.size && !may_be_padded) {
    throw_vocabulary_mismatch(
        fmt::format("vocab_size is {} in the model and {} in the draft model", target.size, draft.size));
  }
  if (!has_tokenizers || (target.size == draft.size && read_file(target_file) == read_file(draft_file))) return;

  const Tokenizer target_tokenizer(target.model_directory);
  const Tokenizer draft_tokenizer(draft.model_directory);
  for (Token token = 0; token < std::max(target.size, draft.size); ++token) {
    const std::string expected = get_token_bytes(target_tokenizer, target, token);
    const std::string actual = get_token_bytes(draft_tokenizer, draft, token);
    if (actual == expected) continue;
    throw_vocabulary_mismatch(
        fmt::format("token {} is {:?} in the model and {:?} in the draft model", token, expected, actual));
  }
}

}  // namespace

ModelSpec read_draft_spec(const World& world, const std::filesystem::path& directory, const SpecOptions& options,
                          const ModelVocabulary& target) {
  ModelSpec spec;
  world.run_collectively([&] {
    spec = read_model_spec(directory);
    require_valid_draft_spec(spec);
    apply_quantization_options(options, spec);
    if (world.is_root()) require_same_vocabulary(target, {directory, spec.vocab_size});
  });
  return spec;
}

}  // namespace rankwise
