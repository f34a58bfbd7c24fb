// quant_method "fp8": E4M3 codes with a scale for each block, as DeepSeek and Qwen publish them, or for each tensor.

#include "loader/checkpoint.hpp"
#include "loader/quantization/quantization_config.hpp"

namespace rankwise {

StoredLayout get_byte_layout(const Checkpoint& checkpoint, const std::string& tensor,
                             const QuantizationScheme& scheme) {
  // Despite its name, "weight_scale_inv" multiplies the codes too.
  StoredLayout layout{.codes = {tensor, scheme.encoding == WeightEncoding::int8 ? "I8" : "F8_E4M3"},
                      .scales = {tensor + (checkpoint.has_tensor(tensor + "_scale_inv") ? "_scale_inv" : "_scale")}};
  if (const std::string zero_points = tensor + "_zero_point"; checkpoint.has_tensor(zero_points)) {
    layout.zero_points = {.tensor = zero_points, .type_name = layout.codes.type_name, .offset = kSymmetricZeroPoint};
  }
  return layout;
}

QuantizationConfig read_fp8_config(const Config& section) {
  require_supported_value(section, "fmt", {"e4m3"});
  QuantizationScheme scheme{.encoding = WeightEncoding::fp8_e4m3, .allows_quantized_input = true};
  if (section.has("weight_block_size")) read_block_shape(section, "weight_block_size", scheme);
  QuantizationConfig config{{{scheme}}, get_byte_layout};
  config.ignored.add_routers();
  config.ignored.add_names(section, "modules_to_not_convert");
  config.ignored.add_names(section, "ignored_layers");
  return config;
}

}  // namespace rankwise
