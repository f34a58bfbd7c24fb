// quant_method "gptq": 4-bit integers with zero points, which are stored even if they are symmetric. Every tensor is
// stored as [inputs, outputs]. With "desc_act", "g_idx" assigns the inputs to groups in an arbitrary order.

#include <functional>

#include "loader/quantization/quantization_config.hpp"

namespace rankwise {
namespace {

StoredLayout get_gptq_layout(int zero_point_offset, const Checkpoint& /*checkpoint*/, const std::string& tensor,
                             const QuantizationScheme& /*scheme*/) {
  const std::string module = get_module_name(tensor);
  return {.codes = {module + ".qweight", "I32", Packing::inputs, true},
          .scales = {.tensor = module + ".scales", .transposed = true},
          .zero_points = {{module + ".qzeros", "I32", Packing::outputs, true, zero_point_offset}},
          .column_groups = module + ".g_idx"};
}

/// "dynamic" maps patterns to settings. Only exclusions are supported.
void add_dynamic_exclusions(const Config& section, ModuleFilter& ignored) {
  constexpr std::string_view kExclusionPrefix = "-:";
  for (const std::string& pattern : section.get_section("dynamic").list_keys()) {
    if (!pattern.starts_with(kExclusionPrefix)) throw_unsupported_quantization(section, "dynamic");
    ignored.add_pattern(pattern.substr(kExclusionPrefix.size()));
  }
}

}  // namespace

QuantizationConfig read_gptq_config(const Config& section) {
  for (const char* key : {"checkpoint_format", "format"}) require_supported_value(section, key, {"gptq", "gptq_v2"});
  if (section.get("is_marlin_format", false)) throw_unsupported_quantization(section, "is_marlin_format");
  if (section.has("rotation")) throw_unsupported_quantization(section, "rotation");

  QuantizationRule rule{read_int4_group_scheme(section)};
  rule.scheme.has_activation_order = section.get("desc_act", false) && !section.get("static_groups", false);
  if (section.get("lm_head", false)) rule.targets.add_name("lm_head");
  // The first version stores each zero point minus one.
  const bool is_first_version = section.get("checkpoint_format", section.get<std::string>("format", "gptq")) == "gptq";
  QuantizationConfig config{{rule}, std::bind_front(get_gptq_layout, is_first_version ? 1 : 0)};
  config.ignored.add_routers();
  add_dynamic_exclusions(section, config.ignored);
  return config;
}

}  // namespace rankwise
