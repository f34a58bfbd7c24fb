#pragma once

#include "kernels/cuda/attention/cache_layout.cuh"
#include "kernels/cuda/common/head_math.cuh"
#include "kernels/cuda/gemm/block_gemm.cuh"
#include "kernels/cuda/gemm/weights.hpp"

namespace rankwise::cuda {

/// Adds the operation's `CacheMode`, with the weights of a `LowRankCache` as device matrices.
struct LatentAttentionParams : AttentionParams {
  LatentAttentionParams(const PagedAttentionOp& op, bool exact)
      : AttentionParams(op, exact), layout(op.get_latent_layout().value_or(LatentLayout{})) {
    if (const auto* low_rank = std::get_if<LowRankCache>(&op.mode)) {
      up_projection = low_rank->up_projection;
      key_weight = DeviceWeight::get_matrix(*up_projection.key_weight);
      value_weight = DeviceWeight::get_matrix(*up_projection.value_weight);
    }
  }

  constexpr bool has_latents() const { return layout.latent_dim > 0; }
  constexpr bool has_up_projection() const { return key_weight.data != nullptr; }
  /// A page's keys or values are up-projected into a shared memory tile of [kPageTokens, stride] floats.
  constexpr int get_tile_stride() const {
    return has_up_projection() ? std::max(cache.heads.key_size, cache.heads.value_size) + 8 : 0;
  }
  constexpr int get_tile_bytes() const { return kPageTokens * get_tile_stride() * int{sizeof(float)}; }

  LatentLayout layout;
  KvUpProjection up_projection;
  Matrix key_weight;
  Matrix value_weight;
};

/// The first `token_count` latents of one page of a sequence. All threads of a block call the projections together,
/// with a `tile` that no thread still reads. The results are in f32.
template <class T>
struct LatentPage {
  const LatentAttentionParams& op;
  const SequenceRows& sequence;
  int page;
  int token_count;

  template <class Stored = T>
  __device__ const Stored* get_latents(int part = 0) const {
    return get_page_latents<Stored>(op.cache, op.batch, op.layout, sequence, page, part);
  }

  __device__ void project_values(int kv_head, float* tile) const {
    project(op.value_weight, op.up_projection.value_bias, kv_head, op.cache.heads.value_size, tile);
  }

  __device__ void project_keys(int kv_head, float* tile) const {
    project(op.key_weight, op.up_projection.key_bias, kv_head, op.cache.heads.key_size, tile);
    for (int token = get_warp_index(); token < token_count; token += static_cast<int>(blockDim.x) / kWarpSize) {
      float* const key = tile + token * op.get_tile_stride();
      if (op.up_projection.key_norm != nullptr) normalize(key);
      rotate(key, page * kPageTokens + token);
    }
    __syncthreads();
  }

 private:
  __device__ void project(const Matrix& weight, const float* bias, int kv_head, int size, float* tile) const {
    const int width = op.layout.get_page_width();
    const int first = kv_head * size;
    for (int part = 0; part < op.layout.get_part_count(sequence); ++part) {
      multiply_in_block<T, 4>(size, token_count, width,
                              make_row_accessor(weight.get_row<T>(first) + part * width, weight.stride),
                              make_row_accessor(get_latents(part), width), [&](int column, int token, float sum) {
                                float& value = tile[token * op.get_tile_stride() + column];
                                value = sum + (part > 0 ? value : bias != nullptr ? bias[first + column] : 0);
                              });
    }
    __syncthreads();
  }

  /// In both functions, one warp processes one key, and each lane the same pairs of it.
  __device__ void normalize(float* key) const {
    const KvUpProjection& up_projection = op.up_projection;
    const int size = op.cache.heads.key_size;
    const float scale = rsqrtf(compute_mean_square(key, size) + up_projection.epsilon);
    for (int i = 2 * get_lane_index(); i < size; i += 2 * kWarpSize) {
      store(key + i, Floats<2>{{key[i] * scale * up_projection.key_norm[i],
                                key[i + 1] * scale * up_projection.key_norm[i + 1]}});
    }
  }

  __device__ void rotate(float* key, int position) const {
    const KvUpProjection& up_projection = op.up_projection;
    for (int i = 2 * get_lane_index(); i < up_projection.rotary_size; i += 2 * kWarpSize) {
      const float frequency = up_projection.frequencies[up_projection.table_offsets[sequence.first_row] + i / 2];
      multiply_complex(key + i, compute_cos_sin(position, frequency, up_projection.rope_scale).values);
    }
  }
};

}  // namespace rankwise::cuda
