#include "models/fp8_cache.hpp"

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>

namespace rankwise {
namespace {

constexpr std::string_view kFp8CacheRemedy = "use --kv-dtype auto";

std::optional<std::string_view> find_fp8_obstacle(const AttentionSpec& attention) {
  if (std::holds_alternative<LinearAttentionSpec>(attention.variant)) return "linear attention";
  if (std::holds_alternative<LowRankSpec>(attention.variant)) return "low-rank attention";
  if (attention.page_budget > 0) return "sparse attention";
  return std::nullopt;
}

void validate_kv_cache_scheme(const Config& scheme) {
  const auto require_value = [&]<class T>(std::string_view key, const T& supported) {
    if (scheme.get(key, supported) == supported) return;
    scheme.throw_invalid_value(key, fmt::format("must be {} for --kv-dtype fp8; {}", supported, kFp8CacheRemedy));
  };
  require_value("type", std::string("float"));
  require_value("num_bits", 8);
  require_value("strategy", std::string("tensor"));
  require_value("symmetric", true);
  require_value("dynamic", false);
}

/// Reads the scale of `part`, 'k' or 'v', in the attention module `module`, under any name that quantizers give it.
std::optional<float> find_kv_scale(const Checkpoint& checkpoint, std::string_view module, char part) {
  for (const std::string& name :
       {fmt::format("{}.{}_scale", module, part), fmt::format("{0}.{1}_proj.{1}_scale", module, part),
        fmt::format("{}.attn.{}_scale", module, part), fmt::format("{}.{}_proj.output_scale", module, part),
        fmt::format("{}.kv_scale", module)}) {
    if (!checkpoint.has_tensor(name)) continue;
    const Shape& shape = checkpoint.get_tensor_info(name).shape;
    require(std::ranges::all_of(shape, [](Index extent) { return extent == 1; }),
            "tensor {} is not a scalar, but --kv-dtype fp8 takes one scale for each layer; {}", name, kFp8CacheRemedy);
    float scale = 0;
    checkpoint.read(name, {{0, 1}, {0, 1}}, {&scale, DType::f32, 1, 1, 1});
    constexpr float kMaxScale = 1e20F;
    require(scale >= 1 / kMaxScale && scale <= kMaxScale, "tensor {} is {}, but a scale must be from {} to {}; {}",
            name, scale, 1 / kMaxScale, kMaxScale, kFp8CacheRemedy);
    return scale;
  }
  return std::nullopt;
}

/// Returns the parent of the output projection, such as "model.layers.0.self_attn".
std::string_view get_attention_module(const AttentionSpec& attention) {
  const std::string_view weight = attention.output.weight.segments.front().tensor;
  return weight.substr(0, weight.rfind('.', weight.rfind('.') - 1));
}

}  // namespace

void enable_fp8_cache(ModelSpec& model) {
  for (DecoderLayerSpec& layer : model.layers) {
    if (layer.attention.is_delta_net()) continue;  // Its state stays f32.
    if (const auto feature = find_fp8_obstacle(layer.attention)) {
      fail("--kv-dtype fp8 does not support {}; {}", *feature, kFp8CacheRemedy);
    }
    layer.attention.kv_format.is_fp8 = true;
  }
}

bool has_fp8_cache(const ModelSpec& model) {
  return std::ranges::any_of(model.layers,
                             [](const DecoderLayerSpec& layer) { return layer.attention.kv_format.is_fp8; });
}

void read_fp8_cache_scales(const Config& config, const Checkpoint& checkpoint, ModelSpec& model) {
  const Config scheme = config.get_section("quantization_config").get_section("kv_cache_scheme");
  validate_kv_cache_scheme(scheme);
  for (DecoderLayerSpec& layer : model.layers) {
    KvFormat& format = layer.attention.kv_format;
    if (!format.is_fp8) continue;
    const std::string_view module = get_attention_module(layer.attention);
    const auto read_scale = [&](char part) {
      const std::optional<float> scale = find_kv_scale(checkpoint, module, part);
      require(scale || scheme.empty(), "config.json has a kv_cache_scheme, but tensor {}.{}_scale is missing; {}",
              module, part, kFp8CacheRemedy);
      return scale.value_or(1);
    };
    format.key_scale = read_scale('k');
    format.value_scale = std::holds_alternative<MlaSpec>(layer.attention.variant) ? format.key_scale : read_scale('v');
  }
}

}  // namespace rankwise
