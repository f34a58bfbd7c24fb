#pragma once

// The attention operations. See operations.hpp for the common contract.

#include <cstdint>
#include <optional>
#include <variant>

#include "kernels/ops/attention_mask.hpp"
#include "kernels/ops/kv_cache.hpp"
#include "kernels/ops/sampling_math.hpp"
#include "kernels/weight.hpp"

namespace rankwise {

/// Computes a token's keys and values from its latent u: K = rope(norm(key_weight u + key_bias)), and
/// V = value_weight u + value_bias. Both are then rounded to the backend's dtype.
struct KvUpProjection {
  const Weight* key_weight = nullptr;  ///< [KV heads * key size, latent_dim]
  const Weight* value_weight = nullptr;
  const float* key_bias = nullptr;  ///< Optional, as are the next two.
  const float* value_bias = nullptr;
  const float* key_norm = nullptr;  ///< The weight of a per-head RMS norm.
  float epsilon = 0;
  int rotary_size = 0;  ///< The remaining fields are as in `RopeCosSinOp`. All rows of a sequence use one table.
  const std::int32_t* table_offsets = nullptr;
  const float* frequencies = nullptr;
  float rope_scale = 1;
};

/// The pages hold keys and values, written by `RopeCacheEpilogue`.
struct KeyValueCache {};
/// The pages hold the latents of the one KV head of absorbed MLA, written by `CacheLatentsOp`. A latent is its token's
/// key, and its last `value_size` elements are the value.
struct MlaCache {};
/// The pages hold latents, written by `CacheLatentsOp`, from which attention computes the keys and values.
struct LowRankCache {
  LatentLayout layout;
  KvUpProjection up_projection;
};

using CacheMode = std::variant<KeyValueCache, MlaCache, LowRankCache>;

/// The pages that sparse attention reads for each row and KV head: ascending indices into the sequence's page table,
/// padded with -1. They include the first and the last visible page, and all visible pages if those fit in `budget`.
struct SelectedPages {
  std::int32_t* pages = nullptr;  ///< [rows, KV heads, budget]
  int budget = 0;                 ///< At least 2.

  constexpr std::int32_t* get_pages(Index row, Index kv_head, const Heads& heads) const {
    return pages + (row * heads.kv_count + kv_head) * budget;
  }
};

/// The results of attention over disjoint sets of keys, before normalization, as f32
/// [parts, query heads, rows, 2 + value size]. Each is the maximum score m in the backend's units, Σ exp(score - m),
/// and the values weighted by those terms: a log-sum-exp and its output. If the sum is zero, the rest is undefined.
struct AttentionParts {
  static constexpr Index kHeaderSize = 2;

  float* data = nullptr;
  Index part_count = 0;
  Index head_count = 0;
  Index row_count = 0;
  Index value_size = 0;

  constexpr Index get_head_size() const { return row_count * (kHeaderSize + value_size); }
  constexpr Index get_size() const { return part_count * head_count * get_head_size(); }
  constexpr float* get_result(Index part, Index head, Index row) const {
    return data + (part * head_count + head) * get_head_size() + row * (kHeaderSize + value_size);
  }
};

/// Causal attention over a paged cache. The outputs of padding rows are left unchanged.
/// Tokens before a sequence's rows were cached before the latest `Backend::copy`, so a kernel may prefetch them.
/// Here and in dense attention, scaled queries and softmax weights may be rounded to the backend's dtype.
struct PagedAttentionOp {
  Matrix queries;  ///< [rows, query heads * key size]
  KvCache cache;
  Batch batch;
  float scale = 1;
  AttentionMask mask;
  Matrix output;                                ///< [rows, query heads * value size]
  std::optional<SelectedPages> selected_pages;  ///< Makes attention sparse.
  CacheMode mode;
  /// Replaces `output`, and is required if the cache's partition is split. Part 0 covers all owned pages. On an exact
  /// backend, part i covers the i-th class that the head's KV head owns, and a page table's entry must be a page of
  /// the class that `Backend::get_class_run_length` implies.
  std::optional<AttentionParts> parts;

  /// Returns true if the query at `position` reads only some of its visible pages.
  constexpr bool is_sparse_at(int position) const {
    return selected_pages && mask.get_visible_pages(position).size() > selected_pages->budget;
  }
  /// Returns nothing for a `KeyValueCache`.
  constexpr std::optional<LatentLayout> get_latent_layout() const {
    if (const auto* low_rank = std::get_if<LowRankCache>(&mode)) return low_rank->layout;
    if (std::holds_alternative<MlaCache>(mode)) return LatentLayout{cache.heads.key_size};
    return std::nullopt;
  }
};

/// Merges `parts`, in order, into attention over the union of their keys. On an exact backend, the parts of all page
/// classes merge into the same bits as `PagedAttentionOp::output`. The outputs of padding rows are left unchanged.
struct MergeAttentionOp {
  AttentionParts parts;  ///< Followed by at least 64 readable bytes.
  Batch batch;
  Matrix output;                 ///< [rows, query heads * value size]
  const float* sinks = nullptr;  ///< Optional; as in `AttentionMask`.
};

/// [rows, KV heads, pages] of `pack_argmax(score, index in the sequence's page table)`, or zero for an unscored page.
struct PageScores {
  PackedArgmax* data = nullptr;
  Index row_count = 0;
  Index kv_head_count = 0;
  Index page_count = 0;
  Range local_heads;  ///< This rank's KV heads. Ranks combine their scores with a max-reduction.

  constexpr Index get_word_count() const { return row_count * kv_head_count * page_count; }
  constexpr PackedArgmax* get_row(Index row, Index local_head) const {
    return data + (row * kv_head_count + local_heads.begin + local_head) * page_count;
  }
};

/// Returns true if sparse attention selects `page` regardless of its keys: the first visible page, the last, and if
/// `budget` allows, the one before the last, because the last may hold a single token.
constexpr bool is_always_selected(Index page, Range visible_pages, int budget) {
  return page == visible_pages.begin || page >= visible_pages.end - (budget > 2 ? 2 : 1);
}

/// Stores the elementwise minimum and maximum of the keys of each page that the step completes, and then writes every
/// word of `scores`. A visible page scores infinity if it `is_always_selected`. Otherwise it scores the maximum, over
/// the local query heads, of Σ max(q * minimum, q * maximum) plus the mask's bias at its last position.
struct ScorePagesOp {
  PagedAttentionOp attention;  ///< Sparse. It is not run, and may have no heads.
  void* key_bounds = nullptr;  ///< [pages, KV heads, 2, `Heads::get_key_bound_size()`] in the KV cache type.
  PageScores scores;
};

/// Selects the pages with the highest scores.
struct SelectPagesOp {
  PageScores scores;
  SelectedPages selected_pages;
};

inline constexpr float kLinearAttentionEpsilon = 1e-6F;

/// With φ = elu + 1, and sums over a sequence's tokens up to and including the row's:
/// output = φ(q) Σ φ(k)ᵀ v / (φ(q) Σ φ(k)ᵀ + `kLinearAttentionEpsilon`), all in f32.
/// The first page of a sequence's table holds the two sums, in `Heads::get_state_size()` floats. They are reset to zero
/// at position 0.
struct LinearAttentionOp {
  Matrix qkv;
  KvCache cache;
  Batch batch;
  int chunk_size = 1;  ///< The maximum row count per state update. An exact backend uses 1, which is batch-invariant.
  Matrix output;
};

/// Values added to the scaled scores of (sequence, local query head, query, key); -infinity masks a key.
struct ScoreMask {
  const float* data = nullptr;  ///< Optional. Each [queries, keys] plane is contiguous.
  Index sequence_stride = 0;    ///< Zero broadcasts a plane.
  Index head_stride = 0;
};

/// Attention over uncached sequences of equal length. The output of a query whose keys are all masked is zero.
/// Unlike the other operations it may allocate, and its inputs may be arbitrary column slices.
struct DenseAttentionOp {
  Matrix queries;  ///< [sequences * query length, query heads * key size]
  Matrix keys;     ///< [sequences * key length, KV heads * key size]
  Matrix values;   ///< [sequences * key length, KV heads * value size]
  Heads heads;
  Index sequence_count = 0;
  float scale = 1;
  bool causal = false;  ///< Query i attends to keys up to i + key length - query length.
  ScoreMask mask;
  Matrix output;
};

}  // namespace rankwise
