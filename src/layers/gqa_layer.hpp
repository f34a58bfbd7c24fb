#pragma once

#include <vector>

#include "layers/qkv_parallel_linear.hpp"
#include "rankwise/gqa_types.hpp"

namespace rankwise {

/// Standalone grouped-query attention without positional encoding or a KV cache, sharded by heads.
/// Every rank makes the same calls with the same arguments, and receives the complete result.
class GqaLayer {
 public:
  GqaLayer(const Rank& rank, const GqaConfig& config, const WeightSource& weights);

  /// Self-attention, from [B, S, D] to [B, S, D]. A fully masked query outputs zeros.
  std::vector<float> operator()(const Sequences& x, const GqaMask& mask = {}) const;
  /// Cross-attention: keys and values come from `context`, [B, T, D].
  std::vector<float> operator()(const Sequences& x, const Sequences& context, const GqaMask& mask = {}) const;

 private:
  GqaLayer(WeightLoader&& loader, const GqaConfig& config, const HeadLayout& heads);

  OwnedMatrix project_qkv(const Sequences& input) const;
  std::vector<float> compute_attention(const Matrix& query_qkv, const Matrix& context_qkv, Index batch_size,
                                       const GqaMask& mask) const;

  const Rank& rank_;
  Index hidden_size_;
  HeadLayout heads_;
  QKVParallelLinear qkv_;
  RowParallelLinear output_;
};

}  // namespace rankwise
