#include "layers/qkv_parallel_linear.hpp"
#include "models/families/experts.hpp"

namespace rankwise {
namespace {

/// The differences between V2 and V3.
struct DeepseekVersion {
  DeepseekExperts experts;
  bool mlp_bias;
  bool interleaved;
};

constexpr double kLatentNormEpsilon = 1e-6;  // transformers ignores rms_norm_eps for these norms.

/// Reads the size of one part of a key. The parts are views of one row, so each must start aligned.
int read_aligned_size(const Config& config, std::string_view key, int fallback) {
  const int size = config.get_positive_int(key, fallback);
  if (size % kRowAlignment != 0 || size > kMaxHeadDim) {
    config.throw_invalid_value(key, fmt::format("should be a multiple of {}, up to {}", kRowAlignment, kMaxHeadDim));
  }
  return size;
}

/// Returns YaRN's mscale for the attention scale, which is multiplied by its square.
double get_score_mscale(const Config& config) {
  const Config scaling = get_rope_section(config);
  const double weight = scaling.get("mscale_all_dim", 0.0);
  if (weight == 0 || get_rope_type(scaling) == "default") return 1;
  return get_yarn_mscale(scaling.get_positive_number("factor"), weight);
}

ModelSpec build_deepseek_spec(const Config& config, const DeepseekVersion& version) {
  const int head_count = config.get_positive_int("num_attention_heads");
  if (config.get_positive_int("num_key_value_heads", head_count) != head_count) {
    config.throw_invalid_value("num_key_value_heads", "should equal num_attention_heads in latent attention");
  }
  const int latent_dim = read_aligned_size(config, "kv_lora_rank", 512);
  const int rope_size = read_aligned_size(config, "qk_rope_head_dim", 64);
  const int nope_size = read_aligned_size(config, "qk_nope_head_dim", 128);
  const int value_size = read_aligned_size(config, "v_head_dim", 128);
  const int query_latent_dim = config.is_null("q_lora_rank") ? 0 : config.get_positive_int("q_lora_rank", 1536);
  const LinearStorage storage{.has_bias = config.get("attention_bias", false)};
  const HeadLayout stored_heads(head_count, head_count, nope_size + rope_size, value_size);
  const double mscale = get_score_mscale(config);

  const auto customize_layer = [&](LlamaLayer& layer) {
    const std::string prefix = layer.prefix + "self_attn.";
    const auto make_down_projection = [&](const char* projection, const char* norm, int width, int output_size) {
      return MlaSpec::DownProjection{
          make_replicated_linear(prefix + projection, output_size, layer.hidden_size, storage),
          make_rms_norm(prefix + norm, width, kLatentNormEpsilon)};
    };
    // For each head in order, kv_b_proj has the rows of the key's NoPE part, then those of the value.
    const auto make_up_projection = [&](Index size, Index base) {
      const ShardingSpec sharding{.extent = head_count * size,
                                  .unit_size = size,
                                  .offset = base,
                                  .units_per_run = 1,
                                  .run_stride = nope_size + value_size};
      return std::vector{
          TensorSegment{prefix + "kv_b_proj.weight", {head_count * sharding.run_stride, latent_dim}, sharding}};
    };
    MlaSpec mla{
        .latent = make_down_projection("kv_a_proj_with_mqa", "kv_a_layernorm", latent_dim, latent_dim + rope_size),
        .keys = {make_up_projection(nope_size, 0), true},
        .values = {make_up_projection(value_size, nope_size)},
        .qk_nope_head_dim = nope_size,
        .interleaved = version.interleaved};
    if (query_latent_dim > 0) {
      mla.query = make_down_projection("q_a_proj", "q_a_layernorm", query_latent_dim, query_latent_dim);
    }
    const ShardingSpec queries = make_qkv_shardings(stored_heads.get_global_heads())[0];
    layer.spec.attention = {
        .heads = {head_count, 1, rope_size + latent_dim, latent_dim},
        .qkv = make_column_parallel({{prefix + (mla.query ? "q_b_proj" : "q_proj"), queries.extent, queries}},
                                    mla.query ? query_latent_dim : layer.hidden_size, {}),
        .output = make_attention_output(prefix + "o_proj", stored_heads, layer.hidden_size, storage),
        .scale = static_cast<float>(get_attention_scale(stored_heads) * mscale * mscale),
        .rope = layer.spec.attention.rope,
        .variant = mla};
    version.experts.customize_layer(layer);
  };
  ModelSpec model = build_llama_variant_spec(
      config, {.head_size = rope_size, .mlp = {.has_bias = version.mlp_bias}, .customize_layer = customize_layer});
  reject_sliding_window(config, model);
  ignore_prediction_layers(config, model);
  return model;
}

}  // namespace

ModelSpec build_deepseek_v2_spec(const Config& stored_config) {
  const Config config = stored_config.with_defaults({{"vocab_size", 102400},
                                                     {"hidden_size", 4096},
                                                     {"intermediate_size", 11008},
                                                     {"num_hidden_layers", 32},
                                                     {"num_attention_heads", 32},
                                                     {"max_position_embeddings", 2048},
                                                     {"moe_intermediate_size", 1407},
                                                     {"n_routed_experts", 64},
                                                     {"n_shared_experts", 2},
                                                     {"first_k_dense_replace", 0}});
  return build_deepseek_spec(config, {{config, DeepseekExperts::Version::v2}, config.get("mlp_bias", false), true});
}

ModelSpec build_deepseek_v3_spec(const Config& stored_config) {
  const Config config = stored_config.with_defaults({{"vocab_size", 129280},
                                                     {"hidden_size", 7168},
                                                     {"intermediate_size", 18432},
                                                     {"num_hidden_layers", 61},
                                                     {"num_attention_heads", 128},
                                                     {"max_position_embeddings", 4096},
                                                     {"num_key_value_heads", 128},
                                                     {"moe_intermediate_size", 2048},
                                                     {"n_routed_experts", 256},
                                                     {"n_shared_experts", 1},
                                                     {"num_experts_per_tok", 8},
                                                     {"n_group", 8},
                                                     {"topk_group", 4},
                                                     {"first_k_dense_replace", 3}});
  return build_deepseek_spec(config, {{config, DeepseekExperts::Version::v3, 2.5},
                                      false,
                                      config.get("rope_interleave", !config.is_null("rope_interleave"))});
}

}  // namespace rankwise
