#pragma once

// FlashAttention for a warp's 16 queries: an online softmax over one block of keys at a time.

#include <numbers>

#include "kernels/cuda/attention/cache_layout.cuh"
#include "kernels/cuda/common/mma_layout.cuh"

namespace rankwise::cuda {

/// Calls `use(Stored{}, size)` with the cache's element type, and the head size as a compile-time constant. Kernels are
/// instantiated for each common size, and once for any key and value sizes up to `kMaxHeadSize`.
template <class Use>
void dispatch_head_size(const AttentionParams& op, const Use& use) {
  const Heads& heads = op.cache.heads;
  const auto use_type = [&](auto element) {
    switch (heads.key_size == heads.value_size ? heads.key_size : 0) {
      case 64: return use(element, std::integral_constant<int, 64>{});
      case 96: return use(element, std::integral_constant<int, 96>{});
      case 128: return use(element, std::integral_constant<int, 128>{});
      default: return use(element, std::integral_constant<int, kMaxHeadSize>{});
    }
  };
  if (op.cache.format.is_fp8) return use_type(KvCode{});
  dispatch_half_type(op.queries.type, use_type);
}

/// Lower than any score, but finite, so that a row with no visible key produces no NaN.
inline constexpr float kMinScore = -1e30F;

/// Returns the sink of `head` in base-2 units. The product is never contracted, so every kernel gets the same bits.
__device__ inline float get_sink_score(const float* sinks, Index head) {
  return max(kMinScore, __fmul_rn(sinks[head], std::numbers::log2e_v<float>));
}

/// A lane works on rows lane / 4 + 8h for h < `kHalves`. Keys and values have the cache's tiled layout. With `kHopper`,
/// a warpgroup calls the multiplications together, and they are asynchronous.
///
/// FP8 codes are expanded to f16 in registers, whichever 16-bit type the queries have. Of each 16 columns, a lane then
/// holds four adjacent ones, and the MMA's first 8 columns are the even ones. Queries and outputs follow that order.
template <class Stored, int kSize, int kKeys, int kHalves, bool kHopper>
class FlashAttention {
  static constexpr bool kFp8 = kIsKvCode<Stored>;
  static_assert(!kFp8 || !kHopper, "WGMMA cannot expand codes");

 public:
  /// The type of MMA operands. Queries and outputs have its size, and unless the cache is FP8, its type.
  using T = std::conditional_t<kFp8, half, Stored>;

  __device__ explicit FlashAttention(const AttentionParams& op)
      : op_(op), scale_(op.scale * std::numbers::log2e_v<float> * get_key_factor()) {}

  __device__ int get_key_size() const { return kSize == kMaxHeadSize ? op_.cache.heads.key_size : kSize; }
  __device__ int get_value_size() const { return kSize == kMaxHeadSize ? op_.cache.heads.value_size : kSize; }
  /// These return the size of `token_count` cached tokens.
  __device__ int get_key_bytes(int token_count) const { return token_count * get_key_size() * int{sizeof(Stored)}; }
  __device__ int get_value_bytes(int token_count) const { return token_count * get_value_size() * int{sizeof(Stored)}; }

  /// A null row is loaded as zeros.
  __device__ void load_queries(const T* const (&rows)[kHalves]) {
#pragma unroll
    for (int step = 0; step < kSize / 16; ++step) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const T* const row = rows[i % 2 % kHalves];
        const bool exists = i % 2 < kHalves && step * 16 < get_key_size() && row != nullptr;
        const int column =
            step * 16 + (kFp8 ? get_lane_index() % 4 * 4 + i / 2 * 2 : get_lane_index() % 4 * 2 + i / 2 * 8);
        queries_[step].words[i] = exists ? load_packed<2>(row + column).words[0] : 0;
      }
    }
    if constexpr (kFp8) convert_queries();
  }

  /// Stores two adjacent outputs.
  __device__ void store_output(T* target, Floats<2> pair) const {
    if (kFp8 && op_.queries.type == DType::bf16) return store(reinterpret_cast<bf16*>(target), pair);
    store(target, pair);
  }

  __device__ void reset() {
#pragma unroll
    for (int i = 0; i < kSize / 2; ++i) sums_[i] = 0;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      max_score_[half] = kMinScore;
      exp_sum_[half] = 0;
    }
  }

  /// Adds the sink of `head` to a row that has no keys yet.
  __device__ void add_sink(int half, const float* sinks, int head) {
    max_score_[half] = get_sink_score(sinks, head);
    exp_sum_[half] = get_lane_index() % 4 == 0 ? 1 : 0;
  }

  __device__ void multiply_keys(SharedAddress keys) {
    if constexpr (kHopper) {
      const std::uint64_t tiles = make_tiled_descriptor(keys, 128, kSize * 16);
      fence_wgmma();
#pragma unroll
      for (int step = 0; step < kSize / 16; ++step) {
        start_wgmma<T, false>(scores_, queries_[step], tiles + step * 16, step > 0);
      }
      commit_wgmma();
    } else if constexpr (kFp8) {
      clear_scores();
      for_each_code_tile(keys, get_key_size(), [&](int key, int column, ExpandedCodes low, ExpandedCodes high) {
        multiply_pair(&scores_[key / 2], queries_[column / 16], {{low.even, low.odd, high.even, high.odd}});
      });
    } else {
      clear_scores();
      const SharedAddress row = keys + get_lane_index() / 16 * get_key_size() * 16 + get_lane_index() % 16 * 16;
#pragma unroll
      for (int step = 0; step < kSize / 16; ++step) {
        if (step * 16 >= get_key_size()) break;
#pragma unroll
        for (int key = 0; key < kKeys; key += 16) {
          multiply_pair(&scores_[key / 2], queries_[step], load_tiles(row + key * get_key_size() * 2 + step * 256));
        }
      }
    }
  }

  /// Adds the ALiBi bias to a row. `position` is that of the block's first key.
  __device__ void add_alibi_bias(int half, float slope, int position) {
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      get_element(scores_, half, i) += compute_alibi_bias(slope, position + get_key_index(i)) / get_key_factor();
    }
  }

  /// Masks a row's scores for the block's keys outside [first, last].
  __device__ void mask(int half, int first, int last) {
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      if (get_key_index(i) < first || get_key_index(i) > last) get_element(scores_, half, i) = -INFINITY;
    }
  }

  /// Replaces scores by their exponentials, relative to each row's new maximum.
  __device__ void update_softmax() {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      float tile_max = get_element(scores_, half, 0);
#pragma unroll
      for (int i = 1; i < kKeys / 4; ++i) tile_max = max(tile_max, get_element(scores_, half, i));
      const float max_score = max(max_score_[half], reduce_lanes<4>(tile_max, Max{}) * scale_);
      rescale_[half] = exp2_approx(max_score_[half] - max_score);
      max_score_[half] = max_score;
      exp_sum_[half] *= rescale_[half];
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        float& score = get_element(scores_, half, i);
        score = exp2_approx(fmaf(score, scale_, -max_score));
        exp_sum_[half] += score;
      }
    }
  }

  /// Rescales the outputs to the new maximum, and packs the probabilities as an MMA operand. No WGMMA may be pending.
  __device__ void prepare_values() {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
#pragma unroll
      for (int i = 0; i < kSize / 4; ++i) get_element(sums_, half, i) *= rescale_[half];
    }
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      weights_[i / 4].words[i % 4] = i % 2 < kHalves ? pack_pair<T>(scores_[2 * i], scores_[2 * i + 1]) : 0;
    }
  }

  __device__ void multiply_values(SharedAddress values) {
    if constexpr (kHopper) {
      const std::uint64_t tiles = make_tiled_descriptor(values, kSize * 16, 128);
      fence_wgmma();
#pragma unroll
      for (int step = 0; step < kKeys / 16; ++step) {
        start_wgmma<T, true>(sums_, weights_[step], tiles + step * kSize * 2, true);
      }
      commit_wgmma();
    } else if constexpr (kFp8) {
      for_each_code_tile<true>(
          values, get_value_size(), [&](int key, int column, ExpandedCodes low, ExpandedCodes high) {
            multiply_pair(&sums_[column / 2], weights_[key / 16], {{low.even, high.even, low.odd, high.odd}});
          });
    } else {
      const SharedAddress row = values + get_lane_index() / 8 % 2 * get_value_size() * 16 +
                                get_lane_index() / 16 * 128 + get_lane_index() % 8 * 16;
#pragma unroll
      for (int column = 0; column < kSize; column += 16) {
        if (column >= get_value_size()) break;
#pragma unroll
        for (int step = 0; step < kKeys / 16; ++step) {
          multiply_pair(&sums_[column / 2], weights_[step],
                        load_tiles<true>(row + step * get_value_size() * 32 + column * 16));
        }
      }
    }
  }

  /// Waits for the scores, while `kPendingCount` later WGMMA groups may be pending.
  template <int kPendingCount>
  __device__ void wait_for_scores() {
    if constexpr (kHopper) {
      wait_for_wgmma<kPendingCount>();
      pin_accumulators(scores_);
    }
  }

  __device__ void wait_for_outputs() {
    if constexpr (kHopper) {
      wait_for_wgmma<0>();
      pin_accumulators(sums_);
    }
  }

  /// Returns a row's maximum scaled score, in base-2 units.
  __device__ float get_max_score(int half) const { return max_score_[half]; }
  /// Returns a row's sum of exponentials. All lanes call this together.
  __device__ float get_exp_sum(int half) const { return reduce_lanes<4>(exp_sum_[half], Sum{}); }

  /// Calls `visit(column, a, b)` for each pair of a row's weighted sums that this lane holds.
  template <class Visit>
  __device__ void for_each_output_pair(int half, const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kSize / 4; i += 2) {
      if (i * 4 >= get_value_size()) break;
      if constexpr (kFp8) {
        const float factor = op_.cache.format.value_scale * ExpandedCodes::kDivisor;
        const int even = i / 4 * 4 + i / 2 % 2;
        visit(i / 4 * 16 + get_lane_index() % 4 * 4 + i % 4, get_element(sums_, half, even) * factor,
              get_element(sums_, half, even + 2) * factor);
      } else {
        visit(i * 4 + get_lane_index() % 4 * 2, get_element(sums_, half, i), get_element(sums_, half, i + 1));
      }
    }
  }

 private:
  /// Returns the ratio of a key to its MMA operand.
  __device__ float get_key_factor() const { return kFp8 ? op_.cache.format.key_scale * ExpandedCodes::kDivisor : 1; }

  __device__ void clear_scores() {
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) scores_[i] = 0;
  }

  /// Converts the queries to f16, with saturation, and separates their even and odd columns.
  __device__ void convert_queries() {
    constexpr float kMaxHalf = 65504;
    const auto unpack = [&](std::uint32_t word) {
      if (op_.queries.type == DType::f16) return Packed<half, 2>{{word}}.unpack();
      Floats<2> pair = Packed<bf16, 2>{{word}}.unpack();
      for (float& value : pair.values) value = value > kMaxHalf ? kMaxHalf : value < -kMaxHalf ? -kMaxHalf : value;
      return pair;
    };
#pragma unroll
    for (Fragment& fragment : queries_) {
#pragma unroll
      for (int row = 0; row < kHalves; ++row) {
        const Floats<2> first = unpack(fragment.words[row]);
        const Floats<2> second = unpack(fragment.words[row + 2]);
        fragment.words[row] = pack_pair<T>(first.values[0], second.values[0]);
        fragment.words[row + 2] = pack_pair<T>(first.values[1], second.values[1]);
      }
    }
  }

  /// Calls `visit(key, column, low, high)` for each 16 keys by 16 columns of a matrix of codes, with this lane's codes
  /// in the first and in the second 8 keys: 4 columns of one key, or if `kTransposed`, 2 columns of each of 2 keys.
  template <bool kTransposed = false, class Visit>
  __device__ static void for_each_code_tile(SharedAddress matrix, int size, const Visit& visit) {
    const SharedAddress row = matrix + get_lane_index() / 8 % 2 * size * 8 + get_lane_index() % 8 * 16;
#pragma unroll
    for (int column = 0; column < kSize; column += 32) {
      if (column >= size) break;
      const bool has_next = column + 16 < size;
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        const Fragment codes =
            load_tiles<kTransposed>(row + key * size + column * 8 + (has_next ? get_lane_index() / 16 * 128 : 0));
        visit(key, column, ExpandedCodes(codes.words[0]), ExpandedCodes(codes.words[1]));
        if (has_next) visit(key, column + 16, ExpandedCodes(codes.words[2]), ExpandedCodes(codes.words[3]));
      }
    }
  }

  /// Returns the i-th value that this lane holds of a row.
  __device__ static float& get_element(float* values, int half, int i) { return values[i / 2 * 4 + half * 2 + i % 2]; }

  __device__ static int get_key_index(int i) { return i / 2 * 8 + i % 2 + get_lane_index() % 4 * 2; }

  __device__ static void multiply_pair(float* sums, const Fragment& a, const Fragment& b) {
    multiply_add<T>(sums, a, b.words[0], b.words[1]);
    multiply_add<T>(sums + 4, a, b.words[2], b.words[3]);
  }

  const AttentionParams& op_;
  float scale_;
  Fragment queries_[kSize / 16];
  float scores_[kKeys / 2];
  Fragment weights_[kKeys / 16];
  float sums_[kSize / 2];
  float max_score_[kHalves];
  float exp_sum_[kHalves];
  float rescale_[kHalves];
};

}  // namespace rankwise::cuda
