#pragma once

// Decodes a quantized tile in shared memory to the left operands of tensor core instructions, in registers. Codes are
// decoded two at a time, to values that the 16-bit type T represents exactly.

#include "kernels/cuda/common/mma_layout.cuh"
#include "kernels/cuda/common/tensor_map.hpp"
#include "kernels/cuda/gemm/quantized_matrix.hpp"

namespace rankwise::cuda {

/// A tile has the columns of this many input boxes, and a box those of this many MMAs.
inline constexpr int kBoxesPerTile = kQuantizedTileColumns / kBoxColumns;
inline constexpr int kFragmentsPerBox = kBoxColumns / 16;
using BoxFragments = Fragment[kFragmentsPerBox];

template <WeightEncoding kEncodingValue, ScaleType kScaleTypeValue, bool kHasSlotsValue = true>
struct StaticFormat {
  static constexpr WeightEncoding kEncoding = kEncodingValue;
  static constexpr ScaleType kScaleType = kScaleTypeValue;
  static constexpr bool kHasSlots = kHasSlotsValue;
  static constexpr int kBits = get_code_bits(kEncoding);
  static constexpr int kFragmentsPerScale = kScaleType == ScaleType::fp8_e4m3 ? 1 : 2;
};

/// Calls `use(StaticFormat{})` for the format of `matrix`.
template <class Use>
__device__ void dispatch_format(const QuantizedMatrix& matrix, const Use& use) {
  using Encoding = WeightEncoding;
  if (matrix.slot_bytes == 0) {
    if (matrix.encoding == Encoding::int8) return use(StaticFormat<Encoding::int8, ScaleType::f32, false>{});
    return use(StaticFormat<Encoding::fp8_e4m3, ScaleType::f32, false>{});
  }
  if (matrix.scale_type == ScaleType::bf16) return use(StaticFormat<Encoding::int4, ScaleType::bf16>{});
  if (matrix.scale_type == ScaleType::f16) return use(StaticFormat<Encoding::int4, ScaleType::f16>{});
  if (matrix.scale_type == ScaleType::e8m0) return use(StaticFormat<Encoding::fp4_e2m1, ScaleType::e8m0>{});
  if (matrix.scale_type == ScaleType::fp8_e4m3) return use(StaticFormat<Encoding::fp4_e2m1, ScaleType::fp8_e4m3>{});
  if (matrix.encoding == Encoding::fp8_e4m3) return use(StaticFormat<Encoding::fp8_e4m3, ScaleType::f32>{});
  if (matrix.encoding == Encoding::int8) return use(StaticFormat<Encoding::int8, ScaleType::f32>{});
  use(StaticFormat<Encoding::int4, ScaleType::f32>{});
}

/// Decodes the field at bit `shift` of each half of a word to a pair of T.
template <class T>
class PairDecoder {
  static constexpr int kMantissaBits = std::is_same_v<T, half> ? 10 : 7;
  static constexpr int kExponentBias = std::is_same_v<T, half> ? 15 : 127;
  static constexpr std::uint32_t kBothHalves = 0x10001;
  static constexpr std::uint32_t kSigns = 0x8000 * kBothHalves;
  static constexpr std::uint32_t kOnes = (kExponentBias << kMantissaBits) * kBothHalves;

 public:
  /// The power of two whose unit in the last place is 1, so that its mantissa field is an integer that is added to it.
  static constexpr std::uint32_t kIntegerBase = kOnes + (kMantissaBits << kMantissaBits) * kBothHalves;

  /// `zero_points` is `kIntegerBase` plus the zero point.
  __device__ static std::uint32_t decode_int4(std::uint32_t word, int shift, std::uint32_t zero_points) {
    return subtract(mask_and_set(word >> shift, 0xF * kBothHalves, kIntegerBase), zero_points);
  }

  /// A bf16 mantissa has only seven bits, so the sign bit, which has the value -128, is decoded separately.
  __device__ static std::uint32_t decode_int8(std::uint32_t word, int shift) {
    return subtract(mask_and_set(word >> shift, 0x7F * kBothHalves, kIntegerBase),
                    mask_and_set(word >> shift, 0x80 * kBothHalves, kIntegerBase));
  }

  /// Aligns the sign, exponent and mantissa with those of T, and corrects the exponent's bias.
  template <int kExponentBits, int kFractionBits>
  __device__ static std::uint32_t decode_float(std::uint32_t word, int shift) {
    constexpr int kMagnitudeBits = kExponentBits + kFractionBits;
    constexpr int kLowestBit = kMantissaBits - kFractionBits;
    constexpr std::uint32_t kMagnitudes = (((1 << kMagnitudeBits) - 1) << kLowestBit) * kBothHalves;
    constexpr int kBiasDifference = kExponentBias - ((1 << (kExponentBits - 1)) - 1);
    const std::uint32_t aligned = shift > kLowestBit ? word >> (shift - kLowestBit) : word << (kLowestBit - shift);
    const std::uint32_t pair = mask_and_set(aligned, kMagnitudes, word << (15 - kMagnitudeBits - shift) & kSigns);
    return multiply(pair, kOnes + (kBiasDifference << kMantissaBits) * kBothHalves);
  }

  __device__ static std::uint32_t multiply(std::uint32_t a, std::uint32_t b) {
    return multiply_add_pairs<T>(a, b, kSigns);
  }

 private:
  __device__ static std::uint32_t subtract(std::uint32_t a, std::uint32_t b) {
    return multiply_add_pairs<T>(b, kOnes | kSigns, a);
  }
};

/// Returns this lane's words of chunks 2 `index` and 2 `index` + 1, each for its upper and then its lower row.
template <int kBits>
__device__ Fragment load_chunk_pair(const std::byte* tile, int index) {
  const int lane = get_lane_index();
  return load_tiles(get_shared_address(tile) +
                    QuantizedMatrix::get_chunk_offset(lane % kStripRows, 2 * index + lane / kStripRows, kBits));
}

/// Returns the scales in `slot` of this lane's two rows.
template <ScaleType kType>
__device__ Floats<2> load_lane_scales(const std::byte* slot) {
  const int index = get_lane_index() / 4 * 2;
  if constexpr (get_scale_size(kType) == 1) {
    const unsigned codes = *reinterpret_cast<const std::uint16_t*>(slot + index);
    return {{decode_byte_scale(kType, codes & 0xFF), decode_byte_scale(kType, codes >> 8)}};
  } else {
    using Half = std::conditional_t<kType == ScaleType::f16, half, bf16>;
    return load<2>(reinterpret_cast<const std::conditional_t<kType == ScaleType::f32, float, Half>*>(slot) + index);
  }
}

/// Returns the row scales of this lane's two rows of `strip`, or ones.
__device__ inline Floats<2> load_row_scales(const QuantizedMatrix& matrix, int strip) {
  if (matrix.row_scales == nullptr || strip >= matrix.get_strip_count()) return {{1, 1}};
  const float* const scales = matrix.row_scales + strip * kStripRows + get_lane_index() / 4;
  return {{scales[0], scales[8]}};
}

template <int kSumCount>
__device__ void scale_rows(float (&sums)[kSumCount], const Floats<2>& scales) {
#pragma unroll
  for (int i = 0; i < kSumCount; ++i) sums[i] *= scales.values[i / 2 % 2];
}

/// A warp's codes and scales for the columns of one input box.
template <class T, class Format>
class BoxDecoder {
 public:
  __device__ BoxDecoder(const QuantizedMatrix& matrix, const std::byte* tile, int box) {
#pragma unroll
    for (int i = 0; i < kLoadCount; ++i) codes_[i] = load_chunk_pair<Format::kBits>(tile, box * kLoadCount + i);
#pragma unroll
    for (int i = 0; i < kScaleCount; ++i) {
      const std::byte* const slot = tile + matrix.get_slot_offset(box * kBoxColumns + i * kBoxColumns / kScaleCount);
      scales_[i] = Format::kHasSlots ? load_lane_scales<Format::kScaleType>(slot) : Floats<2>{{1, 1}};
      if (Format::kEncoding == WeightEncoding::int4 && matrix.has_zero_points) {
        const std::byte* const zero_points = slot + kStripRows * get_scale_size(Format::kScaleType);
        zero_points_[i] = reinterpret_cast<const std::uint16_t*>(zero_points)[get_lane_index() / 4];
      } else {
        zero_points_[i] = kSymmetricZeroPoint * 0x101;
      }
    }
  }

  __device__ const Floats<2>& get_scales(int fragment) const { return scales_[fragment / Format::kFragmentsPerScale]; }

  /// Returns the unscaled values of the 16 columns with index `fragment`.
  __device__ Fragment decode_fragment(int fragment) const {
    Fragment values;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int bit = (2 * fragment + i / 2) * Format::kBits;
      const int chunk = bit / 16;
      values.words[i] = decode_pair(codes_[chunk / 2].words[chunk % 2 * 2 + i % 2], bit % 16,
                                    zero_points_[fragment / Format::kFragmentsPerScale], i % 2 == 1);
    }
    return values;
  }

  /// Computes the values times their groups' scales. The caller applies the row scales to its sums.
  __device__ void scale_fragments(BoxFragments& fragments) const {
    transform_fragments(fragments, [](std::uint32_t pair, float scale, int /*lane_row*/) {
      if constexpr (!Format::kHasSlots) {
        return pair;
      } else if constexpr (kScalesFitT) {
        return PairDecoder<T>::multiply(pair, pack_pair<T>(scale, scale));
      } else {
        return multiply_in_f32(pair, scale);
      }
    });
  }

  /// Computes the same bits as `dequantize`.
  __device__ void dequantize_fragments(const Floats<2>& row_scales, BoxFragments& fragments) const {
    transform_fragments(fragments, [&](std::uint32_t pair, float scale, int lane_row) {
      return multiply_in_f32(pair, scale * row_scales.values[lane_row]);
    });
  }

 private:
  static constexpr int kLoadCount = Format::kBits / 4;
  static constexpr int kScaleCount = kFragmentsPerBox / Format::kFragmentsPerScale;
  /// Whether T represents every scale exactly.
  static constexpr bool kScalesFitT =
      Format::kScaleType == ScaleType::fp8_e4m3 ||
      (std::is_same_v<T, half> ? Format::kScaleType == ScaleType::f16
                               : Format::kScaleType == ScaleType::bf16 || Format::kScaleType == ScaleType::e8m0);

  template <class Transform>
  __device__ void transform_fragments(BoxFragments& fragments, const Transform& transform) const {
#pragma unroll
    for (int fragment = 0; fragment < kFragmentsPerBox; ++fragment) {
      const Fragment values = decode_fragment(fragment);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        fragments[fragment].words[i] = transform(values.words[i], get_scales(fragment).values[i % 2], i % 2);
      }
    }
  }

  __device__ static std::uint32_t multiply_in_f32(std::uint32_t pair, float factor) {
    const Floats<2> values = Packed<T, 2>{{pair}}.unpack();
    return pack_pair<T>(values.values[0] * factor, values.values[1] * factor);
  }

  __device__ static std::uint32_t decode_pair(std::uint32_t word, int shift, std::uint32_t zero_points,
                                              bool is_lower_row) {
    using Decoder = PairDecoder<T>;
    if constexpr (Format::kEncoding == WeightEncoding::int4) {
      return Decoder::decode_int4(word, shift,
                                  __byte_perm(zero_points, Decoder::kIntegerBase, is_lower_row ? 0x5151 : 0x5050));
    } else if constexpr (Format::kEncoding == WeightEncoding::int8) {
      return Decoder::decode_int8(word, shift);
    } else {
      return Decoder::template decode_float<Format::kBits / 2, Format::kBits / 2 - 1>(word, shift);
    }
  }

  Fragment codes_[kLoadCount];
  Floats<2> scales_[kScaleCount];
  std::uint32_t zero_points_[kScaleCount];  ///< A byte for each of the lane's rows.
};

/// Returns the right operands of fragments `fragment` and `fragment` + 1 for eight tokens of a swizzled box.
__device__ inline Fragment load_box_operands(SharedAddress box, int first_token, int fragment) {
  return load_tiles(box + get_swizzled_offset(first_token + get_lane_index() % 8, 2 * fragment + get_lane_index() / 8));
}

/// Adds the product of a tile, without its row scales, and `kTokens` input rows to the first of `sums`. It scales each
/// group's sums, which for few tokens takes fewer instructions than scaling its weights.
/// `load_input(box, first_token, fragment)` returns what `load_box_operands` does.
template <class T, class Format, int kTokens, int kSumCount, class LoadInput>
__device__ void multiply_quantized_tile(float (&sums)[kSumCount], const QuantizedMatrix& matrix, const std::byte* tile,
                                        const LoadInput& load_input) {
  [[maybe_unused]] constexpr int kUnroll = kTokens <= 16 ? kBoxesPerTile : 1;
#pragma unroll kUnroll
  for (int box = 0; box < kBoxesPerTile; ++box) {
    const BoxDecoder<T, Format> decoder(matrix, tile, box);
#pragma unroll
    for (int fragment = 0; fragment < kFragmentsPerBox; fragment += 2) {
      const Fragment weights[2] = {decoder.decode_fragment(fragment), decoder.decode_fragment(fragment + 1)};
#pragma unroll
      for (int token = 0; token < kTokens; token += 8) {
        const Fragment x = load_input(box, token, fragment);
#pragma unroll
        for (int first = 0; first < 2; first += Format::kFragmentsPerScale) {
          float products[4] = {};
#pragma unroll
          for (int k = first; k < first + Format::kFragmentsPerScale; ++k) {
            multiply_add<T>(products, weights[k], x.words[2 * k], x.words[2 * k + 1]);
          }
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            float& sum = sums[token / 2 + i];
            sum = fmaf(products[i], decoder.get_scales(fragment + first).values[i / 2], sum);
          }
        }
      }
    }
  }
}

/// Returns the `load_input` of `multiply_quantized_tile` for consecutive swizzled boxes of `kBoxTokens` rows.
template <int kBoxTokens>
__device__ auto make_box_loader(SharedAddress boxes) {
  return [=](int box, int first_token, int fragment) {
    return load_box_operands(boxes + box * kBoxTokens * kBoxRowBytes, first_token, fragment);
  };
}

/// Adds the product of `fragments` and a swizzled box to `sums`. With `kHopper`, it only starts and commits WGMMAs.
template <class T, bool kHopper, int kSumCount>
__device__ void multiply_fragments(float (&sums)[kSumCount], BoxFragments& fragments, SharedAddress box) {
  if constexpr (kHopper) {
#pragma unroll
    for (int i = 0; i < 4 * kFragmentsPerBox; ++i) pin_register(fragments[i / 4].words[i % 4]);
    fence_wgmma();
#pragma unroll
    for (int k = 0; k < kFragmentsPerBox; ++k) {
      start_wgmma<T, false>(sums, fragments[k], make_swizzled_descriptor(box) + 2 * k, true);
    }
    commit_wgmma();
  } else {
#pragma unroll
    for (int k = 0; k < kFragmentsPerBox; k += 2) {
#pragma unroll
      for (int token = 0; token < 2 * kSumCount; token += 8) {
        const Fragment x = load_box_operands(box, token, k);
        multiply_add<T>(&sums[token / 2], fragments[k], x.words[0], x.words[1]);
        multiply_add<T>(&sums[token / 2], fragments[k + 1], x.words[2], x.words[3]);
      }
    }
  }
}

}  // namespace rankwise::cuda
