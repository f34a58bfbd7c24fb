// quant_method "mxfp4", as gpt-oss is published: stacked experts in E2M1, with a power of two for each 32 inputs.

#include "loader/quantization/quantization_config.hpp"

namespace rankwise {
namespace {

StoredLayout get_mxfp4_layout(const Checkpoint& /*checkpoint*/, const std::string& tensor,
                              const QuantizationScheme& /*scheme*/) {
  return {.codes = {tensor + "_blocks", "U8", Packing::inputs}, .scales = {tensor + "_scales"}};
}

}  // namespace

QuantizationConfig read_mxfp4_config(const Config& /*section*/) {
  QuantizationRule rule{.scheme = {WeightEncoding::fp4_e2m1, {1, 32}, ScaleType::e8m0}, .targets_all_linear = false};
  rule.targets.add_name("experts");
  return {{rule}, get_mxfp4_layout};
}

}  // namespace rankwise
