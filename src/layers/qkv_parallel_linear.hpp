#pragma once

#include <array>
#include <string>

#include "layers/linear.hpp"

namespace rankwise {

/// For one module whose outputs are [Q|K|V].
LinearSpec make_fused_qkv(const std::string& module, const HeadLayout& heads, Index input_size, LinearStorage storage);
/// For one module whose outputs are [query heads|K|V] for each KV head in order.
LinearSpec make_grouped_qkv(const std::string& module, const HeadLayout& heads, Index input_size,
                            LinearStorage storage);
/// For separate Q, K and V modules.
LinearSpec make_separate_qkv(const std::array<std::string, 3>& modules, const HeadLayout& heads, Index input_size,
                             LinearStorage storage);
/// Like `make_separate_qkv`, for a Q module that outputs [query|gate] for each head. The result is [Q|K|V|gate].
LinearSpec make_gated_qkv(const std::array<std::string, 3>& modules, const HeadLayout& heads, Index input_size,
                          LinearStorage storage);
/// The output projection, sharded by the same query heads.
LinearSpec make_attention_output(const std::string& module, const HeadLayout& heads, Index output_size,
                                 LinearStorage storage);

/// Returns the shardings of Q, K and V as separate tensors.
std::array<ShardingSpec, 3> make_qkv_shardings(const Heads& heads);

/// Checkpoints pair a head's element i with element i + rotary_size / 2 for RoPE. The returned order makes each pair
/// adjacent in both Q and K, which leaves the attention scores unchanged.
RowOrder make_rope_pair_order(const Heads& heads, int rotary_size);

/// One local [Q|K|V] matrix: this rank's query heads, and the KV heads of their groups.
/// If a group spans several ranks, its KV head is replicated on each.
class QKVParallelLinear : public ColumnParallelLinear {
 public:
  QKVParallelLinear(WeightLoader& loader, const LinearSpec& spec, const HeadLayout& heads, int rotary_size = 0);

  const Heads& get_heads() const { return heads_; }

 private:
  Heads heads_;
};

}  // namespace rankwise
