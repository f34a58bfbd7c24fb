#include "layers/norm.hpp"

namespace rankwise {

NormSpec make_rms_norm(const std::string& module, Index width, double epsilon) {
  return {NormKind::rms, static_cast<float>(epsilon), make_replicated_spec(module + ".weight", {width})};
}

NormSpec make_layer_norm(const std::string& module, Index width, double epsilon) {
  return {NormKind::layer, static_cast<float>(epsilon), make_replicated_spec(module + ".weight", {width}),
          make_replicated_spec(module + ".bias", {width})};
}

VectorTransform make_offset_transform(float offset) {
  if (offset == 0) return {};
  return [offset](std::span<float> weights) {
    for (float& weight : weights) weight += offset;
  };
}

NormLayer::NormLayer(WeightLoader& loader, const std::optional<NormSpec>& spec) {
  if (!spec) return;
  weight_ = loader.load_vector(spec->weight, std::identity{},
                               [offset = spec->weight_offset, factor = spec->weight_factor](std::span<float> weights) {
                                 for (float& weight : weights) weight = (weight + offset) * factor;
                               });
  bias_ = loader.load_vector(spec->bias);
  norm_ = {spec->kind, spec->epsilon, get_data<float>(weight_), get_data<float>(bias_)};
}

}  // namespace rankwise
