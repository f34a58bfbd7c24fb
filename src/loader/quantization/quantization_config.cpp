#include "loader/quantization/quantization_config.hpp"

#include <algorithm>
#include <ranges>
#include <regex>

namespace rankwise {

void ModuleFilter::add_name(std::string_view name) {
  while (name.starts_with("model.") || name.starts_with("language_model.")) name.remove_prefix(name.find('.') + 1);
  names_.emplace(name);
}

void ModuleFilter::add_names(const Config& section, std::string_view key) {
  for (const std::string& name : section.get<std::vector<std::string>>(key, {})) add_name(name);
}

void ModuleFilter::add_pattern(const std::string& pattern) try {
  constexpr std::size_t kMaxPatternLength = 2000;  // std::regex recurses on its input.
  require(pattern.size() <= kMaxPatternLength, "a module pattern in quantization_config is longer than {} characters",
          kMaxPatternLength);
  patterns_.emplace_back([regex = std::regex(pattern)](const std::string& module) {
    return std::regex_search(module, regex, std::regex_constants::match_continuous);
  });
} catch (const std::regex_error& error) {
  fail("the module pattern {:.80?} in quantization_config is not supported: {}", pattern, error.what());
}

void ModuleFilter::add_routers() {
  for (const char* name : {"gate", "router", "shared_expert_gate"}) add_name(name);
}

bool ModuleFilter::matches(const std::string& tensor) const {
  const std::string module = get_module_name(tensor);
  auto components = module | std::views::split('.');
  for (auto first = components.begin(); first != components.end(); ++first) {
    for (auto last = first; last != components.end(); ++last) {
      if (names_.contains(std::string_view((*first).begin(), (*last).end()))) return true;
    }
  }
  return std::ranges::any_of(patterns_, [&](const auto& matches_pattern) { return matches_pattern(module); });
}

const QuantizationScheme* QuantizationConfig::find_scheme(const std::string& tensor, bool is_linear) const {
  if (ignored.matches(tensor)) return nullptr;
  auto rule = std::ranges::find_if(rules, [&](const QuantizationRule& each) { return each.targets.matches(tensor); });
  if (rule == rules.end() && is_linear) rule = std::ranges::find_if(rules, &QuantizationRule::targets_all_linear);
  return rule == rules.end() ? nullptr : &rule->scheme;
}

std::optional<QuantizationConfig> read_quantization_config(const Config& model_config) {
  if (model_config.has("quantization")) throw_unsupported_quantization(model_config, "quantization");  // MLX's key.
  if (!model_config.has("quantization_config")) return std::nullopt;
  const Config section = model_config.get_section("quantization_config");
  const auto method = section.find<std::string>("quant_method");
  if (!method) throw_unsupported_quantization(model_config, "quantization_config");
  if (method == "awq") return read_awq_config(section);
  if (method == "compressed-tensors") return read_compressed_tensors_config(section);
  if (method == "fp8") return read_fp8_config(section);
  if (method == "gptq") return read_gptq_config(section);
  if (method == "mxfp4") return read_mxfp4_config(section);
  throw_unsupported_quantization(section, "quant_method");
}

void read_block_shape(const Config& section, std::string_view key, QuantizationScheme& scheme) {
  const auto shape = section.get<std::vector<int>>(key);
  if (shape.size() != 2 || std::ranges::min(shape) <= 0) section.throw_invalid_value(key, "must be two positive sizes");
  scheme.block = {shape[0], shape[1]};
}

QuantizationScheme read_int4_group_scheme(const Config& section) {
  constexpr int kDefaultGroupSize = 128;
  constexpr int kPerChannel = -1;
  if (section.get("bits", 4) != 4) throw_unsupported_quantization(section, "bits");
  const bool is_per_channel = section.find<int>("group_size") == kPerChannel;
  return {.encoding = WeightEncoding::int4,
          .block = {1, is_per_channel ? kFullExtent : section.get_positive_int("group_size", kDefaultGroupSize)},
          .scale_type = ScaleType::f16,
          .has_zero_points = true};
}

void require_supported_value(const Config& section, std::string_view key,
                             std::initializer_list<std::string_view> supported) {
  const std::optional<std::string> value = section.find<std::string>(key);
  if (value && !std::ranges::contains(supported, *value)) throw_unsupported_quantization(section, key);
}

void throw_unsupported_quantization(const Config& section, std::string_view key) {
  section.throw_invalid_value(key,
                              "is not supported; use the unquantized checkpoint with --quantize, or one in FP8, INT8, "
                              "W4A16, NVFP4, MXFP4, or 4-bit AWQ or GPTQ");
}

}  // namespace rankwise
