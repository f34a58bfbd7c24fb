#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "layers/attention/qk_norm.hpp"
#include "layers/kv_cache_spec.hpp"
#include "layers/norm.hpp"
#include "layers/rope.hpp"

namespace rankwise {

/// Grouped-query attention, including MHA and MQA. Keys and values are cached uncompressed.
struct GqaSpec {};

/// Caches one latent per token, and up-projects it to keys and values. `AttentionSpec::qkv` outputs only Q.
struct LowRankSpec {
  int latent_dim = 0;
  /// If positive, queries from this position on use only the first half of each latent.
  int truncate_from_position = 0;
  LinearSpec down;
  LinearSpec keys;
  LinearSpec values;
};

/// Multi-head latent attention with absorbed up-projections. All heads share one key, [RoPE part|latent], whose latent
/// is also their value. `AttentionSpec::qkv` outputs each query head as [NoPE part|RoPE part].
struct MlaSpec {
  struct DownProjection {
    LinearSpec projection;
    NormSpec norm;
  };

  std::optional<DownProjection> query;  ///< Applied to the input before the query projection.
  DownProjection latent;                ///< Its projection outputs [latent|RoPE part].
  WeightSpec keys;                      ///< Maps each head's NoPE part to the latent space.
  WeightSpec values;                    ///< Maps the latent to each head's output.
  int qk_nope_head_dim = 0;
  bool interleaved = true;  ///< The checkpoint stores the two elements of a RoPE pair adjacently.
};

/// Linear attention: no softmax, and a recurrent state instead of a KV cache.
struct LinearAttentionSpec {
  int chunk_size = 0;
};

/// Gated DeltaNet: a causal convolution and the gated delta rule, with a recurrent state instead of a KV cache.
/// `AttentionSpec::heads` are as in `DeltaNetShape`, and `AttentionSpec::qkv` outputs [Q|K|V|Z].
struct GatedDeltaNetSpec {
  int kernel_size = 0;
  float epsilon = 0;
  WeightSpec gates;        ///< Outputs [B|A]. It is separate from `qkv`, because quantized checkpoints leave it dense.
  WeightSpec convolution;  ///< [channels, 1, kernel_size]
  WeightSpec log_decay_rates;
  WeightSpec decay_biases;
  WeightSpec norm_weight;
};

struct AttentionSpec {
  HeadLayout heads;
  LinearSpec qkv;
  LinearSpec output;
  float scale = 1;
  Rope rope;
  int window = 0;  ///< If positive, a token attends to itself and the previous `window - 1` tokens.
  std::optional<QkNormSpec> qk_norm;
  std::optional<QueryScaling> query_scaling;  ///< Not supported with `MlaSpec`.
  bool alibi = false;
  std::variant<GqaSpec, LowRankSpec, MlaSpec, LinearAttentionSpec, GatedDeltaNetSpec> variant;
  int page_budget = 0;              ///< If positive, the maximum number of pages that a query reads.
  bool splits_sequence = false;     ///< Ranks that share a KV head divide its pages, instead of replicating them.
  std::optional<WeightSpec> sinks;  ///< For each query head, the score of one more key, whose value is zero.
  /// `qkv` also outputs a gate after V, whose sigmoid multiplies the heads' outputs. It needs `qk_norm` and `GqaSpec`.
  bool has_output_gate = false;
  KvFormat kv_format;

  /// Prunes all query heads except `retained_heads`, which is ascending. A cross-head QK norm cannot be pruned.
  void retain_heads(const std::vector<Index>& retained_heads);

  bool is_delta_net() const { return std::holds_alternative<GatedDeltaNetSpec>(variant); }
  /// Returns true if the layer keeps a state of fixed size instead of a KV cache.
  bool is_recurrent() const { return is_delta_net() || std::holds_alternative<LinearAttentionSpec>(variant); }
  /// Returns the layout of the cached latents; it is empty if keys and values are cached uncompressed.
  LatentLayout get_latent_layout() const;
  PagePartition get_page_partition(Shard shard) const;
  /// Returns the mean number of elements that `shard` caches in a page, before latent truncation.
  Index get_page_element_count(Shard shard) const;
  /// A recurrent state has the memory to undo `max_draft_length` tokens, if it supports that.
  LayerCacheSpec get_cache_spec(Shard shard, DType type, Index max_draft_length = 0) const;
  /// Returns the size of sparse attention's key bounds for one page.
  Index get_key_bounds_bytes(Shard shard, DType type) const;
};

}  // namespace rankwise
