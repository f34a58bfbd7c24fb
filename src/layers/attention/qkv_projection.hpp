#pragma once

#include <optional>

#include "layers/attention/attention_spec.hpp"
#include "layers/qkv_parallel_linear.hpp"
#include "layers/rotary_embedding.hpp"

namespace rankwise {

/// The `AttentionSpec::qkv` projection, followed by the optional QK norm, RoPE and the optional query scaling.
class QkvProjection {
 public:
  QkvProjection(const BuildContext& context, const AttentionSpec& spec);

  /// Returns the heads that the projection outputs. For low-rank attention, those are only the query heads.
  const Heads& get_heads() const { return heads_; }
  const std::optional<QkNorm>& get_norm() const { return norm_; }
  const RotaryEmbedding& get_rope() const { return rope_; }

  /// Writes Q to `output`, and K and V to the cache. If `output` is as wide as [Q|K|V], it receives all three.
  void forward(const LinearInput& input, const ForwardContext& context, const Matrix& output) const;
  /// Multiplies the heads' outputs by the sigmoid of the gate from the last `forward`, if the layer has one.
  void apply_output_gate(const ForwardContext& context, const Matrix& attention_output) const;

 private:
  Backend* backend_;
  QKVParallelLinear projection_;
  Heads heads_;
  PagePartition partition_;
  KvFormat kv_format_;
  std::optional<QkNorm> norm_;
  RotaryEmbedding rope_;
  std::optional<QueryScaling> query_scaling_;
  Index gate_width_ = 0;
  ScratchMatrix unnormalized_;  ///< [Q|K|V|gate]. Reserved if there is a norm.
};

}  // namespace rankwise
