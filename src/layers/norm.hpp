#pragma once

#include <optional>
#include <string>

#include "loader/weight_loader.hpp"

namespace rankwise {

struct NormSpec {
  NormKind kind = NormKind::rms;
  float epsilon = 0;
  WeightSpec weight;
  std::optional<WeightSpec> bias;
  float weight_offset = 0;  ///< Added to the stored weight.
  float weight_factor = 1;  ///< Multiplies the weight after that.
};

NormSpec make_rms_norm(const std::string& module, Index width, double epsilon);
NormSpec make_layer_norm(const std::string& module, Index width, double epsilon);

/// Returns a `NormSpec` or `QkNormSpec` that multiplies by 1 + weight, as Gemma's norms do.
template <class Spec>
Spec add_unit_offset(Spec spec) {
  spec.weight_offset = 1;
  return spec;
}

/// Returns the transform that adds `offset` to each element of a norm's weight.
VectorTransform make_offset_transform(float offset);

/// A norm's weights on the device. Without a spec, it is the identity.
class NormLayer {
 public:
  NormLayer(WeightLoader& loader, const std::optional<NormSpec>& spec);

  const Norm& get_norm() const { return norm_; }

 private:
  Buffer weight_;
  Buffer bias_;
  Norm norm_{NormKind::none};
};

}  // namespace rankwise
