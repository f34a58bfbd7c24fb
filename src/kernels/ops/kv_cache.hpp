#pragma once

// The paged KV cache, and the operations that write it. See operations.hpp for the common contract.

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/matrix.hpp"
#include "kernels/ops/heads.hpp"
#include "kernels/ops/page_partition.hpp"

namespace rankwise {

inline constexpr int kPageTokens = 64;

/// How a cache stores its elements: in the backend's KV cache type, or as `encode_fp8(element * (1 / scale))`.
/// An FP8 NaN may be read as 480. Sparse attention and a `LowRankCache` do not support FP8.
struct KvFormat {
  bool is_fp8 = false;
  float key_scale = 1;    ///< Positive. Both scales are 1 unless `is_fp8`.
  float value_scale = 1;  ///< For latents, which are keys and values at once, it equals `key_scale`.

  /// Returns the size of a stored element, on a backend whose KV cache type is `type`.
  constexpr Index get_stored_size(DType type) const { return is_fp8 ? 1 : get_element_size(type); }
  bool operator==(const KvFormat&) const = default;
};

/// One layer's pages. Each holds `kPageTokens * heads.get_kv_elements_per_token()` elements in `format`, in a
/// backend-specific layout. Unwritten slots hold arbitrary finite values. Head sizes are even.
/// `LatentLayout` and `LinearAttentionOp` describe other page contents.
struct KvCache {
  void* data = nullptr;
  Index page_count = 0;
  Heads heads;
  PagePartition partition;  ///< Operations skip the blocks that it does not own.
  KvFormat format;

  /// Returns the index in `data` of an owned block.
  constexpr Index get_block_index(Index page, Index kv_head) const {
    if (!partition.is_split) return page * heads.kv_count + kv_head;
    return partition.get_blocks(page).begin + kv_head - (get_page_class(page) < partition.begin ? 1 : 0);
  }
  /// Returns the index in `data` of an owned page of latents, which is one block.
  constexpr Index get_latent_page_index(Index page) const {
    return partition.is_split ? partition.get_blocks(page).begin : page;
  }
};

/// One sequence's rows in a step, which are its last `row_count` tokens.
struct alignas(16) SequenceRows {
  std::int32_t first_row = 0;
  std::int32_t row_count = 0;
  std::int32_t length = 0;             ///< The cached token count, including these rows. Zero marks a padding row.
  std::int32_t page_table_offset = 0;  ///< Position p is in `Batch::pages[page_table_offset + p / kPageTokens]`.

  constexpr int get_position(Index row) const { return length - row_count + static_cast<int>(row) - first_row; }
};

/// The sequences of a step, in row order. The arrays are in device memory.
struct Batch {
  const SequenceRows* sequences = nullptr;
  const std::int32_t* pages = nullptr;
  int sequence_count = 0;
  int decode_count = 0;  ///< This many leading sequences have one row each; only they may be padding.

  constexpr const SequenceRows& get_sequence(Index row) const {
    if (row < decode_count) return sequences[row];
    const SequenceRows* sequence = sequences + decode_count;
    while (row >= sequence->first_row + sequence->row_count) ++sequence;
    return *sequence;
  }
};

/// The epilogue of a QKV projection, whose result y is [Q|K|V]. In each Q and K head, the pair (y[2i], y[2i + 1]) is
/// multiplied as a complex number by (cos_sin[2i], cos_sin[2i + 1]), for the columns that `cos_sin` has. Q is written
/// to `queries`. K and V are written to the cache at slots[r] = page * kPageTokens + offset, unless that is negative.
/// If `queries` is as wide as y, it receives K and V instead.
struct RopeCacheEpilogue {
  Matrix cos_sin;  ///< f32; no columns for a model without RoPE.
  const std::int32_t* slots = nullptr;
  KvCache cache;
  Matrix queries;
};

/// The layout of a cache of latents, whose pages are row-major [kPageTokens, page width] matrices.
struct LatentLayout {
  int latent_dim = 0;
  /// If positive, each latent has two parts, its halves, which are in separate pages. Rows from this position on have
  /// no pages for the second part, and treat it as zero in every latent.
  int truncate_from_position = 0;

  constexpr int get_page_width() const { return truncate_from_position > 0 ? latent_dim / 2 : latent_dim; }
  constexpr int get_part_count(const SequenceRows& sequence) const {
    return sequence.length <= truncate_from_position ? 2 : 1;
  }
  /// Returns the index in `Batch::pages` of `part` of the logical page `page` of `sequence`.
  constexpr int get_page_table_index(const SequenceRows& sequence, int page, int part) const {
    return sequence.page_table_offset + part * ceil_div(sequence.length, kPageTokens) + page;
  }
};

/// Writes each row of `values`, except padding rows, to the cache slot of its position.
struct CacheLatentsOp {
  Matrix values;  ///< [rows, latent_dim]
  KvCache cache;
  Batch batch;
  LatentLayout layout;
};

/// One layer's part of the KV cache, which starts at byte `offset`.
struct CacheRegion {
  Index offset = 0;
  Index page_bytes = 0;  ///< The mean size, if `partition` is split.
  PagePartition partition;

  /// Returns the bytes of `page`. Both ends are multiples of 16.
  constexpr Range get_bytes(Index page) const {
    if (!partition.is_split || page_bytes == 0) return Range{0, page_bytes}.shift_by(offset + page * page_bytes);
    const Index block_bytes = page_bytes * kPageClassCount / (partition.end - partition.begin);
    const Range blocks = partition.get_blocks(page);
    return Range{blocks.begin * block_bytes, blocks.end * block_bytes}.shift_by(offset);
  }
};

/// Zeroes each of `pages` in each of `regions`.
struct ZeroPagesOp {
  std::byte* cache = nullptr;
  std::span<const CacheRegion> regions;
  std::span<const std::int32_t> pages;
  Index bytes_per_page = 0;  ///< Summed over `regions`, for the cost model.

  constexpr std::span<std::byte> get_bytes(Index region_index, Index page_index) const {
    const Range bytes = regions.data()[region_index].get_bytes(pages.data()[page_index]);
    return {cache + bytes.begin, static_cast<std::size_t>(bytes.size())};
  }
};

/// In a split partition, both pages have the same class.
struct PageCopy {
  std::int32_t source = 0;
  std::int32_t target = 0;
};

/// Performs each of `copies` in each of `regions`. No target is also a source.
struct CopyPagesOp {
  std::byte* cache = nullptr;
  std::span<const CacheRegion> regions;
  std::span<const PageCopy> copies;
  Index bytes_per_page = 0;  ///< Summed over `regions`, for the cost model.

  constexpr std::span<std::byte> get_bytes(Index region_index, Index page) const {
    const Range bytes = regions.data()[region_index].get_bytes(page);
    return {cache + bytes.begin, static_cast<std::size_t>(bytes.size())};
  }
};

}  // namespace rankwise
