// quant_method "awq": 4-bit integers with zero points. Every tensor is stored as [inputs, outputs].

#include "loader/quantization/quantization_config.hpp"

namespace rankwise {
namespace {

StoredLayout get_awq_layout(const Checkpoint& /*checkpoint*/, const std::string& tensor,
                            const QuantizationScheme& /*scheme*/) {
  const std::string module = get_module_name(tensor);
  return {.codes = {module + ".qweight", "I32", Packing::interleaved_outputs, true},
          .scales = {.tensor = module + ".scales", .transposed = true},
          .zero_points = {{module + ".qzeros", "I32", Packing::interleaved_outputs, true}}};
}

}  // namespace

QuantizationConfig read_awq_config(const Config& section) {
  for (const char* key : {"version", "format"}) require_supported_value(section, key, {"gemm", "GEMM"});
  if (section.find<std::string>("backend") == "llm-awq") throw_unsupported_quantization(section, "backend");
  if (!section.get("zero_point", true)) throw_unsupported_quantization(section, "zero_point");
  QuantizationConfig config{{{read_int4_group_scheme(section)}}, get_awq_layout};
  config.ignored.add_routers();
  config.ignored.add_names(section, "modules_to_not_convert");
  return config;
}

}  // namespace rankwise
