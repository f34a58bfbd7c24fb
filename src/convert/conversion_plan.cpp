#include "convert/conversion_plan.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "core/json.hpp"
#include "models/registry.hpp"
#include "models/variants.hpp"

namespace rankwise {
namespace {

ModelSpec build_converted_spec(Json config) {
  return read_model_spec(Config(std::move(config), "the converted model's config"));
}

ModelSpec build_ungated_spec(Json config) {
  config.erase("head_gates");
  config.erase("head_gate_threshold");
  return build_converted_spec(std::move(config));
}

/// Removes the attention variant section, and restores the family's `model_type`.
void remove_variant_section(Json& config) {
  if (config.at("model_type") == kVariantModelType) config["model_type"] = config.at(kVariantSection).at("family");
  config.erase(kVariantSection);
}

void add_variant_section(Json& config, Json variant) {
  variant["version"] = kVariantVersion;
  variant["family"] = std::exchange(config["model_type"], kVariantModelType);
  config[kVariantSection] = std::move(variant);
  config.erase("architectures");
}

/// Sets `kv_head_count` through the first config key that the family honors. Returns false if it has no such key.
bool try_set_kv_head_count(Json& config, int kv_head_count) {
  std::vector<Json> config_patches{Json::object(),
                                   {{"num_key_value_heads", kv_head_count}},
                                   {{"num_kv_heads", kv_head_count}},
                                   {{"multi_query", kv_head_count == 1}}};
  if (std::ranges::all_of(build_ungated_spec(config).layers, &DecoderLayerSpec::has_parallel_residual)) {
    // Falcon's new decoder architecture with one norm equals the old architecture plus GQA.
    config_patches.push_back(
        {{"new_decoder_architecture", true}, {"num_ln_in_parallel_attn", 1}, {"num_kv_heads", kv_head_count}});
  }
  for (const Json& config_patch : config_patches) {
    Json patched_config = config;
    patched_config.update(config_patch);
    if (build_ungated_spec(patched_config).get_heads().get_global_heads().kv_count != kv_head_count) continue;
    config = std::move(patched_config);
    return true;
  }
  return false;
}

void check_kv_head_count(int requested_count, int source_count) {
  std::vector<int> divisors;
  for (int count = 1; count <= source_count; ++count) {
    if (source_count % count == 0) divisors.push_back(count);
  }
  require(std::ranges::count(divisors, requested_count) > 0,
          "--kv-heads {} does not divide the model's {} KV head(s); choose from {}", requested_count, source_count,
          fmt::join(divisors, ", "));
}

void check_kv_rank(int latent_dim, const ModelSpec& source, int kv_head_count) {
  const Heads& heads = source.get_heads().get_global_heads();
  const Index max_latent_dim = std::min(source.hidden_size, Index{kv_head_count} * (heads.key_size + heads.value_size));
  require(latent_dim <= max_latent_dim, "--kv-rank {} exceeds the full rank of K and V, {}; use at most that",
          latent_dim, max_latent_dim);
}

}  // namespace

ConversionPlan plan_conversion(const std::filesystem::path& model_directory, const ConvertOptions& options) {
  require(!read_model_spec(model_directory).quantization,
          "{} is quantized, which `convert` does not support; use the unquantized model", model_directory.string());
  Json config = read_json(model_directory / "config.json");
  ModelSpec source = build_ungated_spec(config);
  const AttentionSpec& attention = source.get_common_attention();
  const bool is_source_linear = std::holds_alternative<LinearAttentionSpec>(attention.variant);
  require(attention.get_latent_layout().latent_dim == 0,
          "{} caches a latent already and has no K and V to convert; use the original model", model_directory.string());
  require(!is_source_linear || !options.latent_dim,
          "{} has linear attention, which has no KV cache for --kv-rank to compress; use the original model",
          model_directory.string());

  const int source_kv_head_count = source.get_heads().get_global_heads().kv_count;
  const int kv_head_count = options.kv_head_count.value_or(source_kv_head_count);
  check_kv_head_count(kv_head_count, source_kv_head_count);

  Json variant = is_source_linear ? config.at(kVariantSection) : Json::object();
  variant.erase("kv_heads");
  remove_variant_section(config);
  if (!try_set_kv_head_count(config, kv_head_count)) {
    variant.emplace("kind", "grouped");
    variant["kv_heads"] = kv_head_count;
  }
  if (options.use_linear_attention) variant["kind"] = "linear";
  if (options.chunk_size) variant["chunk"] = *options.chunk_size;
  if (options.latent_dim) {
    check_kv_rank(*options.latent_dim, source, kv_head_count);
    variant.update({{"kind", "low_rank"}, {"kv_rank", *options.latent_dim}});
    if (options.truncate_from_position) variant["half_rank_from"] = *options.truncate_from_position;
  }
  if (!variant.empty()) add_variant_section(config, variant);

  build_converted_spec(config);
  return {std::move(source), build_ungated_spec(config), config.dump(2) + "\n", variant.empty()};
}

}  // namespace rankwise
