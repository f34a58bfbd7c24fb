#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.hpp"
#include "perf/model/prediction.hpp"

namespace rankwise {

enum class AttentionVariantKind : std::uint8_t { unchanged, grouped, multi_query, linear, sparse };

/// The user's model with a different attention type, and its prediction for the scenario's first case.
struct AttentionVariant {
  AttentionVariantKind kind = AttentionVariantKind::unchanged;
  std::string name;
  std::string command;  ///< The command or flag that produces it.
  Prediction prediction;

  bool needs_uptraining() const {
    return kind != AttentionVariantKind::unchanged && kind != AttentionVariantKind::sparse;
  }
  /// Describes the perplexity that this kind of variant cost a reference model. Empty for the unchanged model.
  std::string_view get_quality_cost() const;
};

/// The recommendation is always the unchanged model, because every variant loses quality.
struct AttentionRecommendation {
  std::vector<AttentionVariant> variants;  ///< The unchanged model, then each variant that it supports.
  std::string_view reason;
  /// The index of the variant to evaluate if quality may be traded for memory or speed, if any variant helps.
  std::optional<std::size_t> alternative_index;
  std::string_view alternative_reason;
};

/// Selects the alternative from the first case's context length and KV memory use, and from `needs_accuracy`. `spec`
/// must have been read from `config`.
AttentionRecommendation recommend_attention(const Json& config, const ModelSpec& spec, int tp_size, Scenario scenario,
                                            bool needs_accuracy);

/// Returns a display name such as "MHA", "GQA, 8 groups" or "MLA".
std::string get_attention_name(const AttentionSpec& attention);
/// Joins the distinct names of the layers.
std::string get_attention_name(const ModelSpec& spec);

/// Compares a latent cache with a key-value cache. Keys and values are sharded by head, whereas a latent is replicated
/// on every rank that has a head.
struct LatentCacheSaving {
  Index latent_value_count = 0;        ///< Per token and layer.
  Index uncompressed_value_count = 0;  ///< Of keys and values, on the rank with the most KV heads.
  /// The smallest tp_size at which keys and values are no larger than the latent, if there is one.
  std::optional<int> break_even_tp_size;
};

/// Returns nullopt unless the KV cache stores latents.
std::optional<LatentCacheSaving> compute_latent_cache_saving(const ModelSpec& spec, int tp_size);

}  // namespace rankwise
