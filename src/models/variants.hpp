#pragma once

// Attention variants, which replace a family's attention. docs/reference/variants.md defines the settings.

#include "loader/config.hpp"
#include "models/model_spec.hpp"

namespace rankwise {

/// The model_type of a variant checkpoint, which other runtimes reject instead of misreading, and its config section.
inline constexpr const char* kVariantModelType = "rankwise";
inline constexpr const char* kVariantSection = "attention_variant";
inline constexpr int kVariantVersion = 1;

/// Applies the attention variant and the head gates in `config`, if any.
void apply_variants(const Config& config, ModelSpec& model);

/// Limits each query to the highest-scoring pages, up to `token_budget` tokens.
void enable_sparse_attention(ModelSpec& model, Index token_budget);

/// Returns the name of an attention feature of `model` that needs replicated KV heads, if there is one.
std::optional<std::string_view> find_unsplittable_feature(const ModelSpec& model);
/// Makes the ranks that share a KV head divide its pages. Throws if `model` has an unsplittable feature.
void enable_sequence_split(ModelSpec& model);

}  // namespace rankwise
