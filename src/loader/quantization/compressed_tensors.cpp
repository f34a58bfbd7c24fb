// quant_method "compressed-tensors", as llm-compressor writes it: FP8 and INT8, and packed W8A16, W4A16, NVFP4 and
// MXFP4.

#include "loader/checkpoint.hpp"
#include "loader/quantization/quantization_config.hpp"

namespace rankwise {
namespace {

StoredLayout get_compressed_tensors_layout(const Checkpoint& checkpoint, const std::string& tensor,
                                           const QuantizationScheme& scheme) {
  if (get_code_bits(scheme.encoding) == 8) {
    StoredLayout layout = get_byte_layout(checkpoint, tensor, scheme);
    if (scheme.encoding == WeightEncoding::int8 && checkpoint.has_tensor(tensor + "_packed")) {
      layout.codes = {.tensor = tensor + "_packed",
                      .type_name = "I32",
                      .packing = Packing::inputs,
                      .offset = 128,
                      .packed_bits = 8};
      layout.column_groups = tensor + "_g_idx";
    }
    return layout;
  }
  const bool is_integer = scheme.encoding == WeightEncoding::int4;
  StoredLayout layout{.codes = {tensor + "_packed", is_integer ? "I32" : "U8", Packing::inputs},
                      .scales = {tensor + "_scale"}};
  if (scheme.scale_type == ScaleType::fp8_e4m3) layout.global_scale = tensor + "_global_scale";
  if (!is_integer) return layout;

  layout.column_groups = tensor + "_g_idx";
  // Packed integers are stored plus 8. Early releases did not pack zero points, and stored symmetric ones too.
  const std::string zero_points = tensor + "_zero_point";
  if (checkpoint.has_tensor(zero_points) && checkpoint.get_tensor_info(zero_points).type_name == "I8") {
    layout.zero_points = {.tensor = zero_points, .type_name = "I8", .offset = kSymmetricZeroPoint};
  } else if (scheme.has_zero_points || checkpoint.has_tensor(zero_points)) {
    layout.zero_points = {zero_points, "I32", Packing::outputs};
  }
  return layout;
}

WeightEncoding read_encoding(const Config& weights) {
  require_supported_value(weights, "type", {"int", "float"});
  const bool is_float = weights.find<std::string>("type") == "float";
  const int bit_count = weights.get("num_bits", 8);
  if (bit_count == 8) return is_float ? WeightEncoding::fp8_e4m3 : WeightEncoding::int8;
  if (bit_count == 4) return is_float ? WeightEncoding::fp4_e2m1 : WeightEncoding::int4;
  throw_unsupported_quantization(weights, "num_bits");
}

/// Throws unless the "format" of `section` is how `encoding` is stored.
void require_format(const Config& section, WeightEncoding encoding) {
  if (section.find<std::string>("format") == "mixed-precision") return;
  if (encoding == WeightEncoding::int4) {
    require_supported_value(section, "format", {"pack-quantized"});
  } else if (encoding == WeightEncoding::fp4_e2m1) {
    require_supported_value(section, "format", {"nvfp4-pack-quantized", "mxfp4-pack-quantized"});
  } else if (encoding == WeightEncoding::int8) {
    require_supported_value(section, "format", {"int-quantized", "naive-quantized", "pack-quantized"});
  } else {
    require_supported_value(section, "format", {"float-quantized", "naive-quantized"});
  }
}

QuantizationScheme read_weight_scheme(const Config& weights) {
  QuantizationScheme scheme{.encoding = read_encoding(weights), .has_zero_points = !weights.get("symmetric", true)};
  if (scheme.has_zero_points && scheme.encoding != WeightEncoding::int4) {
    throw_unsupported_quantization(weights, "symmetric");
  }
  const auto strategy = weights.get<std::string>("strategy");
  if (scheme.encoding == WeightEncoding::fp4_e2m1) {
    require_supported_value(weights, "strategy", {"group", "tensor_group"});
    scheme.scale_type = strategy == "group" ? ScaleType::e8m0 : ScaleType::fp8_e4m3;
  } else {
    require_supported_value(weights, "strategy", {"tensor", "channel", "group", "block"});
  }
  if (scheme.encoding == WeightEncoding::int4) scheme.scale_type = ScaleType::bf16;
  if (strategy == "channel") scheme.block = {1, kFullExtent};
  if (strategy.ends_with("group")) scheme.block = {1, weights.get_positive_int("group_size")};
  if (strategy == "block") read_block_shape(weights, "block_structure", scheme);
  return scheme;
}

/// Adds a module's name, or a pattern that follows "re:".
void add_module_entry(const std::string& entry, ModuleFilter& filter) {
  constexpr std::string_view kPatternPrefix = "re:";
  if (entry.starts_with(kPatternPrefix)) {
    filter.add_pattern(entry.substr(kPatternPrefix.size()));
  } else {
    filter.add_name(entry);
  }
}

QuantizationRule read_rule(const Config& group) {
  QuantizationRule rule{.scheme = read_weight_scheme(group.get_section("weights")), .targets_all_linear = false};
  const Config inputs = group.get_section("input_activations");
  rule.scheme.allows_quantized_input = get_code_bits(rule.scheme.encoding) == 8 && inputs.find<int>("num_bits") == 8 &&
                                       read_encoding(inputs) == rule.scheme.encoding;
  for (const std::string& entry : group.get<std::vector<std::string>>("targets", {})) {
    if (entry == "Linear") {
      rule.targets_all_linear = true;
    } else {
      add_module_entry(entry, rule.targets);
    }
  }
  return rule;
}

}  // namespace

QuantizationConfig read_compressed_tensors_config(const Config& section) {
  require_supported_value(section.get_section("sparsity_config"), "format", {"dense"});
  if (!section.is_empty("transform_config")) throw_unsupported_quantization(section, "transform_config");

  QuantizationConfig config{.get_layout = get_compressed_tensors_layout};
  const Config groups = section.get_section("config_groups");
  for (const std::string& name : groups.list_keys()) {
    const Config group = groups.get_section(name);
    if (!group.has("weights")) continue;  // It quantizes only activations.
    require_format(group.has("format") ? group : section, config.rules.emplace_back(read_rule(group)).scheme.encoding);
  }
  if (config.rules.empty()) section.throw_invalid_value("config_groups", "is not supported: no group has weights");
  for (const std::string& entry : section.get<std::vector<std::string>>("ignore", {})) {
    add_module_entry(entry, config.ignored);
  }
  return config;
}

}  // namespace rankwise
