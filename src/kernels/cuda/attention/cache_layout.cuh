#pragma once

#include "kernels/cuda/attention/attention_params.hpp"
#include "kernels/cuda/attention/cache_element.cuh"

namespace rankwise::cuda {

/// A page holds, for each KV head, a [kPageTokens, key size] matrix and then a [kPageTokens, value size] one.
/// Where the size allows, a matrix is stored as contiguous tiles of 8 tokens by 8 columns, or 16 in FP8, row of tiles
/// by row of tiles, and otherwise row-major. Tensor cores read tiles from shared memory without bank conflicts, so any
/// multiple of 8 tokens is fetched by one linear copy.
template <class Stored>
constexpr unsigned get_page_offset(unsigned token, unsigned column, unsigned size) {
  constexpr unsigned kWidth = kIsKvCode<Stored> ? 16 : 8;
  if (size % kWidth != 0) return token * size + column;
  return token / 8 * 8 * size + column / kWidth * 8 * kWidth + token % 8 * kWidth + column % kWidth;
}

template <class T>
__device__ T* get_page_keys(const KvCache& cache, int page, int kv_head) {
  const Heads& heads = cache.heads;
  return static_cast<T*>(cache.data) +
         cache.get_block_index(page, kv_head) * (kPageTokens * (heads.key_size + heads.value_size));
}

template <class T>
__device__ T* get_page_values(const KvCache& cache, int page, int kv_head) {
  return get_page_keys<T>(cache, page, kv_head) + kPageTokens * cache.heads.key_size;
}

/// Returns one part of the latents in entry `page` of the page table of `sequence`.
template <class T>
__device__ T* get_page_latents(const KvCache& cache, const Batch& batch, const LatentLayout& layout,
                               const SequenceRows& sequence, int page, int part) {
  const Index physical_page = batch.pages[layout.get_page_table_index(sequence, page, part)];
  return static_cast<T*>(cache.data) +
         cache.get_latent_page_index(physical_page) * kPageTokens * layout.get_page_width();
}

__device__ inline const std::int32_t* get_selected_pages(const AttentionParams& op, int row, int kv_head) {
  return op.selected_pages.get_pages(row, kv_head, op.cache.heads);
}

}  // namespace rankwise::cuda
