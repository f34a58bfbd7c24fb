#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "layers/embedding.hpp"
#include "layers/kv_cache_layout.hpp"
#include "layers/qkv_parallel_linear.hpp"
#include "loader/checkpoint.hpp"
#include "models/decoder_layer.hpp"
#include "models/weight_classes.hpp"

namespace rankwise {

/// Layers with the same attention variant and, before pruning, the same heads. Windows, scales and RoPEs may differ.
struct AttentionClass {
  const AttentionSpec* attention = nullptr;  ///< That of the first layer.
  std::vector<Index> layer_indices;
};

/// A model's architecture and weight shapes, without the weights' values.
struct ModelSpec {
  Index hidden_size = 0;
  Index vocab_size = 0;
  Index max_context_length = 0;  ///< The maximum number of positions.
  WeightSpec embedding;
  float embedding_scale = 1;
  std::optional<WeightSpec> position_embedding;
  std::vector<DecoderLayerSpec> layers;
  NormSpec final_norm;
  std::optional<WeightSpec> lm_head;  ///< Absent if tied to the embedding.
  NamingRules naming;
  std::optional<QuantizationConfig> quantization;
  DType dtype = DType::f32;  ///< From config.json; f32 if unspecified.
  float logit_softcap = 0;   ///< If positive, the logits are logit_softcap * tanh(logits / logit_softcap).

  /// Returns the classes in order of their first layers, but Gated DeltaNet last.
  std::vector<AttentionClass> list_attention_classes() const;
  /// Returns the first layer's attention, for commands that convert a model as a whole. Throws unless all layers are in
  /// one class.
  const AttentionSpec& get_common_attention() const;
  /// Returns the first class's heads.
  const HeadLayout& get_heads() const;
  RopeTables get_rope_tables() const;
  /// The layout's groups are the same on every rank. Tiled states can undo `max_draft_length` tokens.
  KvCacheLayout get_cache_layout(Shard shard = {}, DType type = DType::f32, Index max_draft_length = 0) const;
  /// Opens the weights in `directory`, and switches to `MoeSpec::make_alternative_expert` wherever they have that form.
  std::unique_ptr<Checkpoint> open_checkpoint(const std::filesystem::path& directory);
  /// Returns each weight once, in the order in which `Transformer` loads them.
  std::vector<WeightSpec> list_weights() const;
  std::vector<WeightClass> list_weight_classes(int tp_size) const {
    return classify_weights(list_weights(), quantization, tp_size);
  }

  /// Returns the size of the weights on `shard`, with matrices in `type` and vectors in f32.
  Index get_weight_bytes(Shard shard, DType type) const {
    return get_weight_bytes(list_weight_classes(shard.size), shard, type);
  }
  /// The same, with the result of `list_weight_classes`, which is slow for a model with many experts.
  Index get_weight_bytes(std::span<const WeightClass> weights, Shard shard, DType type) const;
  /// Returns the size of one cache page, summed over all layers.
  Index get_page_bytes(Shard shard, DType type) const { return get_cache_layout(shard, type).page_bytes; }
  /// Returns the total cache size on `tp_size` ranks, divided by the size on one rank.
  double get_kv_replication(int tp_size, TensorSplit split = {}) const;
  /// Includes sparse attention's key bounds, and ignores latent truncation. Zero for linear attention.
  Index get_kv_bytes_per_token(Shard shard, DType type) const;
  /// Returns the size of one sequence's recurrent states.
  Index get_state_bytes(Shard shard) const;
  /// Returns the first of `tp_size` ranks with the most weight bytes.
  Shard find_largest_shard(int tp_size) const;
};

}  // namespace rankwise
