#include "perf/model/attention_recommendation.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "models/fp8_cache.hpp"
#include "models/registry.hpp"
#include "models/variants.hpp"

namespace rankwise {
namespace {

constexpr Index kLongContextLength = 8192;
constexpr int kMinGroupCount = 4;
constexpr int kMaxGroupCount = 8;
/// The suggested sparse attention budget is the context length divided by this value.
constexpr Index kSparseDivisor = 4;

/// Returns the spec that `convert` would produce with `settings`, or nullopt if the model family does not support them.
std::optional<ModelSpec> make_converted_spec(Json config, const Json& settings) {
  Json& variant = config[kVariantSection];
  variant["version"] = kVariantVersion;
  variant.update(settings);
  try {
    return read_model_spec(Config(std::move(config), "config.json"));
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::vector<AttentionVariant> list_variants(const Json& config, const ModelSpec& spec, int tp_size,
                                            const Scenario& scenario) {
  const AttentionSpec& attention = spec.layers.front().attention;
  std::vector<AttentionVariant> variants;
  const auto add_variant = [&](AttentionVariantKind kind, std::string command, const ModelSpec& variant) {
    variants.push_back(
        {kind, get_attention_name(variant), std::move(command), predict_scenario(variant, tp_size, scenario)});
  };
  const auto add_converted = [&](AttentionVariantKind kind, const std::string& flag, const Json& settings) {
    if (spec.list_attention_classes().size() > 1 || !std::holds_alternative<GqaSpec>(attention.variant)) return;
    std::optional<ModelSpec> variant = make_converted_spec(config, settings);
    if (!variant) return;
    variant->quantization = spec.quantization;
    if (attention.page_budget > 0 && kind != AttentionVariantKind::linear) {
      enable_sparse_attention(*variant, Index{attention.page_budget} * kPageTokens);
    }
    if (has_fp8_cache(spec) && kind != AttentionVariantKind::linear) enable_fp8_cache(*variant);
    add_variant(kind, "convert " + flag, *variant);
  };

  add_variant(AttentionVariantKind::unchanged, "as it is", spec);
  const int kv_count = spec.get_heads().get_global_heads().kv_count;
  for (int group_count = std::min(kMaxGroupCount, kv_count - 1); group_count > 0; --group_count) {
    if (kv_count % group_count != 0 || (group_count > 1 && group_count < kMinGroupCount)) continue;
    add_converted(group_count > 1 ? AttentionVariantKind::grouped : AttentionVariantKind::multi_query,
                  fmt::format("--kv-heads {}", group_count), {{"kind", "grouped"}, {"kv_heads", group_count}});
  }
  add_converted(AttentionVariantKind::linear, "--attention linear", {{"kind", "linear"}});

  const Index budget = scenario.cases.front().lengths.back() / kSparseDivisor / kPageTokens * kPageTokens;
  if (budget >= Index{2} * kPageTokens && attention.page_budget == 0 && !has_fp8_cache(spec) &&
      !spec.get_cache_layout().groups.has_recurrent_state()) {
    ModelSpec sparse = spec;
    enable_sparse_attention(sparse, budget);
    add_variant(AttentionVariantKind::sparse, fmt::format("--sparse-budget {}", budget), sparse);
  }
  return variants;
}

/// Returns true if the first case uses more than half of the KV cache capacity.
bool is_memory_constrained(const Prediction& prediction) {
  return prediction.page_capacity &&
         2 * prediction.cases.front().kv_bytes > *prediction.page_capacity * prediction.page_bytes;
}

/// The variant kinds to try, in order of preference, and the reason for that order.
struct VariantPreference {
  std::vector<AttentionVariantKind> kinds;
  std::string_view reason;
};

VariantPreference get_variant_preference(Index context, bool has_memory_pressure, bool needs_accuracy) {
  using enum AttentionVariantKind;
  if (context > kLongContextLength && has_memory_pressure && !needs_accuracy) {
    return {{linear, grouped, multi_query}, "the context is past 8k tokens, and memory is short"};
  }
  if (has_memory_pressure) return {{grouped, multi_query}, "memory is short"};
  if (context > kLongContextLength) {
    return {{sparse}, "the context is past 8k tokens, and there is memory for all of it"};
  }
  if (needs_accuracy) return {};
  return {{multi_query}, "the context is short, and --accurate was not given"};
}

/// Returns true if `variant` fits and reduces KV memory (or step time, if it is sparse). Pooling does not when each
/// rank already has one KV head, and sparsity does not when a sliding window is smaller than its budget.
bool is_improvement(const AttentionVariant& variant, const AttentionVariant& unchanged) {
  const CasePrediction& after = variant.prediction.cases.front();
  const CasePrediction& before = unchanged.prediction.cases.front();
  if (variant.kind != AttentionVariantKind::sparse) return after.fits && after.kv_bytes < before.kv_bytes;
  return after.fits && (!after.seconds || after.seconds->get_total() < before.seconds->get_total());
}

}  // namespace

// The perplexities come from docs/reference/quality.md.
std::string_view AttentionVariant::get_quality_cost() const {
  switch (kind) {
    case AttentionVariantKind::unchanged: break;
    case AttentionVariantKind::grouped:
      return "needs uptraining: pooling 12 KV heads to 4 raised GPT-2's perplexity from 76 to 1,033 (193 after brief "
             "uptraining)";
    case AttentionVariantKind::multi_query:
      return "needs uptraining: it raised SmolLM2-135M's perplexity from 38 to 11,138 (291 after brief uptraining)";
    case AttentionVariantKind::linear:
      return "needs uptraining: it raised SmolLM2-135M's perplexity from 38 to 2,063 (1,034 after brief uptraining)";
    case AttentionVariantKind::sparse: return "needs no uptraining: it raised SmolLM2-135M's perplexity by 5%";
  }
  return {};
}

AttentionRecommendation recommend_attention(const Json& config, const ModelSpec& spec, int tp_size, Scenario scenario,
                                            bool needs_accuracy) {
  scenario.cases.erase(scenario.cases.begin() + 1, scenario.cases.end());
  AttentionRecommendation result{list_variants(config, spec, tp_size, scenario)};
  const AttentionVariant& unchanged = result.variants.front();
  result.reason = unchanged.prediction.fits_all_cases()
                      ? "every variant loses quality"
                      : "every variant loses quality; this case needs more ranks or KV memory";
  const auto [kinds, reason] = get_variant_preference(scenario.cases.front().lengths.back(),
                                                      is_memory_constrained(unchanged.prediction), needs_accuracy);
  for (const AttentionVariantKind kind : kinds) {
    for (std::size_t index = 0; index < result.variants.size(); ++index) {
      if (result.variants[index].kind != kind || !is_improvement(result.variants[index], unchanged)) continue;
      result.alternative_index = index;
      result.alternative_reason = reason;
      return result;
    }
  }
  return result;
}

std::string get_attention_name(const AttentionSpec& attention) {
  const Heads& heads = attention.heads.get_global_heads();
  const std::string sparse = attention.page_budget > 0 ? "sparse " : "";
  if (std::holds_alternative<LinearAttentionSpec>(attention.variant)) return "linear";
  if (attention.is_delta_net()) return "Gated DeltaNet";
  if (std::holds_alternative<MlaSpec>(attention.variant)) return sparse + "MLA";
  if (attention.get_latent_layout().latent_dim > 0) {
    return fmt::format("{}low rank {}", sparse, attention.get_latent_layout().latent_dim);
  }
  if (heads.group_size == 1) return sparse + "MHA";
  return heads.kv_count == 1 ? sparse + "MQA" : fmt::format("{}GQA, {} groups", sparse, heads.kv_count);
}

std::string get_attention_name(const ModelSpec& spec) {
  std::vector<std::string> names;
  for (const AttentionClass& layers : spec.list_attention_classes()) {
    const std::string name = get_attention_name(*layers.attention);
    if (!std::ranges::contains(names, name)) names.push_back(name);
  }
  return fmt::to_string(fmt::join(names, " + "));
}

std::optional<LatentCacheSaving> compute_latent_cache_saving(const ModelSpec& spec, int tp_size) {
  const AttentionSpec& attention = spec.layers.front().attention;
  if (attention.get_latent_layout().latent_dim == 0) return std::nullopt;
  Heads uncompressed = attention.heads.get_global_heads();
  if (const auto* latent = std::get_if<MlaSpec>(&attention.variant)) {
    // Without weight absorption, MLA has one key and one value for each query head.
    uncompressed.kv_count = uncompressed.query_count;
    uncompressed.key_size = latent->qk_nope_head_dim + attention.rope.get_rotary_size();
    uncompressed.value_size = static_cast<int>(attention.output.weight.segments.front().sharding->unit_size);
  }
  const HeadLayout layout(uncompressed.query_count, uncompressed.kv_count, uncompressed.key_size,
                          uncompressed.value_size);
  const auto count_kv_values = [&](int size) {
    Index max_count = 0;
    for (int rank = 0; rank < size; ++rank) {
      max_count = std::max(max_count, layout.get_local_heads({rank, size}).get_kv_elements_per_token());
    }
    return max_count;
  };
  LatentCacheSaving saving{attention.get_latent_layout().latent_dim, count_kv_values(tp_size)};
  for (int size = 1; size <= uncompressed.query_count && !saving.break_even_tp_size; ++size) {
    if (count_kv_values(size) <= saving.latent_value_count) saving.break_even_tp_size = size;
  }
  return saving;
}

}  // namespace rankwise
