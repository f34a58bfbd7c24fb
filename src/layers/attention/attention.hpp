#pragma once

#include <memory>

#include "layers/attention/attention_spec.hpp"
#include "layers/sublayer.hpp"

namespace rankwise {

/// Causal attention over this rank's heads, without the output projection.
class Attention {
 public:
  Attention() = default;
  Attention(const Attention&) = delete;
  Attention& operator=(const Attention&) = delete;
  virtual ~Attention() = default;

  /// Appends the step's rows to `context.cache`, and writes the heads' outputs to `output`.
  virtual void forward(const LinearInput& input, const ForwardContext& context, const Matrix& output) const = 0;
};

// One overload for each alternative of `AttentionSpec::variant`, each in its own source file.
std::unique_ptr<Attention> make_attention(const BuildContext&, const AttentionSpec&, const GqaSpec&);
std::unique_ptr<Attention> make_attention(const BuildContext&, const AttentionSpec&, const LowRankSpec&);
std::unique_ptr<Attention> make_attention(const BuildContext&, const AttentionSpec&, const MlaSpec&);
std::unique_ptr<Attention> make_attention(const BuildContext&, const AttentionSpec&, const LinearAttentionSpec&);
std::unique_ptr<Attention> make_attention(const BuildContext&, const AttentionSpec&, const GatedDeltaNetSpec&);

inline std::unique_ptr<Attention> make_attention(const BuildContext& context, const AttentionSpec& spec) {
  return std::visit([&](const auto& variant) { return make_attention(context, spec, variant); }, spec.variant);
}

}  // namespace rankwise
