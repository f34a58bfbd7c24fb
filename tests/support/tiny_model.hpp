#pragma once

// The checkpoints of tests/data/models and tests/data/variants, and their reference results.

#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/dtype.hpp"
#include "core/temporary_directory.hpp"

namespace rankwise::testing {

inline constexpr Index kTinyVocabSize = 150;
/// The references in tests/data/models contain the logits after token 6, token 12, and so on.
inline constexpr Index kReferenceStep = 6;
/// The prompt length of the greedy references.
inline constexpr Index kGreedyPromptLength = 24;

void write_file(const std::filesystem::path& path, std::string_view bytes);
std::string join_tokens(std::span<const Token> tokens);
/// Reads a float32 NumPy file with `row_count` rows of logits.
std::vector<float> read_logits(const std::filesystem::path& path, Index row_count);
/// Returns |actual - expected| / |expected|, or infinity if the sizes differ.
double compute_relative_error(std::span<const float> actual, std::span<const float> expected);
/// Returns the maximum relative error allowed in a row of logits.
double get_logit_tolerance(DType type);

/// A case, such as "llama/yarn-v4" or "variants/linear/gqa", copied to a Hugging Face directory that a test may modify.
class TinyModel {
 public:
  explicit TinyModel(const std::string& name);

  static std::vector<std::string> list_names();
  static std::vector<std::string> list_variant_names();
  /// Returns the prompt of all cases except the variants.
  static std::vector<Token> get_default_prompt();

  const std::filesystem::path& get_directory() const { return directory_.get_path(); }
  /// Return the prompt and the sparse budget of the reference logits.
  const std::vector<Token>& get_prompt() const { return prompt_; }
  std::optional<Index> get_sparse_budget() const { return sparse_budget_; }
  /// Merges a JSON object into config.json.
  void patch_config(std::string_view changes) const;
  /// Stores each of `scales`, by its name in the attention module, in every layer, and marks the checkpoint as
  /// quantized, with `scheme` as its kv_cache_scheme.
  void store_kv_scales(const std::map<std::string, std::vector<float>>& scales, std::string_view scheme = "null") const;

  std::vector<float> read_reference_logits() const;
  std::vector<Token> read_reference_continuation() const;
  /// Returns the maximum relative error over the evenly spaced rows that have a reference. `logits` has one row for
  /// each prompt token.
  double compute_max_error(std::span<const float> logits) const;

 private:
  std::filesystem::path case_;
  TemporaryDirectory directory_;
  std::vector<Token> prompt_;
  std::optional<Index> sparse_budget_;
};

}  // namespace rankwise::testing
