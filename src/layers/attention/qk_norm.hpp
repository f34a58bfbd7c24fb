#pragma once

#include <string>

#include "layers/sublayer.hpp"

namespace rankwise {

/// RMSNorm of the queries and of the keys, applied before RoPE.
struct QkNormSpec {
  WeightSpec weight;  ///< The query weight, followed by the key weight.
  float epsilon = 0;
  float weight_offset = 0;         ///< Added to the stored weight.
  bool normalizes_values = false;  ///< Each value head is normalized too, without a weight.

  bool is_cross_head() const { return weight.segments.front().sharding.has_value(); }
};

/// The modules are "<prefix>q_norm" and "<prefix>k_norm". A cross-head norm takes its mean over all heads.
QkNormSpec make_per_head_qk_norm(const std::string& prefix, const HeadLayout& heads, double epsilon);
QkNormSpec make_cross_head_qk_norm(const std::string& prefix, const HeadLayout& heads, double epsilon);

class QkNorm {
 public:
  QkNorm(const BuildContext& context, const QkNormSpec& spec, const HeadLayout& heads, int rotary_size);

  /// Normalizes the Q and K columns of `qkv`, then applies `epilogue`.
  void forward(const Matrix& qkv, const ForwardContext& context, const RopeCacheEpilogue& epilogue) const;
  /// Returns the key weight of a per-head norm.
  const float* get_key_weight() const { return get_data<float>(weight_) + heads_.get_global_heads().key_size; }

 private:
  /// Fills `output` with the mean square terms of all ranks' Q and K heads, and returns it.
  Matrix reduce_mean_squares(const Matrix& qkv, const Heads& local_heads, const Matrix& output) const;

  const Rank* rank_;
  HeadLayout heads_;
  float epsilon_;
  bool normalizes_values_;
  Buffer weight_;
  std::optional<ScratchMatrix> mean_squares_;  ///< Reserved for a cross-head norm.
};

}  // namespace rankwise
