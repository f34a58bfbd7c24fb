#pragma once

// The element types of a KV cache: the compute types, and FP8 codes.

#if __CUDA_ARCH__ >= 890
#include <cuda_fp8.h>
#endif

#include "kernels/cuda/common/device.cuh"
#include "kernels/weight.hpp"

namespace rankwise::cuda {

/// An element of an FP8 cache, before scaling.
struct KvCode {
  std::uint8_t bits;

  __device__ explicit operator float() const {
    return is_fp8_nan(std::byte{bits}) ? NAN : decode_weight(WeightEncoding::fp8_e4m3, bits);
  }
};

template <class Stored>
inline constexpr bool kIsKvCode = std::is_same_v<Stored, KvCode>;

/// Calls `use(T{}, Stored{})` with the activation type and the cache's element type.
template <class Use>
void dispatch_cache_types(DType type, const KvFormat& format, const Use& use) {
  dispatch_type(type, [&](auto element) {
    if (format.is_fp8) return use(element, KvCode{});
    use(element, element);
  });
}

template <int kCount>
__device__ Floats<kCount> load(const KvCode* source, int valid = kCount) {
  Floats<kCount> floats;
#pragma unroll
  for (int i = 0; i < kCount; ++i) floats.values[i] = i < valid ? static_cast<float>(source[i]) : 0;
  return floats;
}

/// Stores the codes of `floats` times `inverse_scale`. `target` is aligned to `kCount` bytes.
template <int kCount>
__device__ void store_codes(void* target, const Floats<kCount>& floats, float inverse_scale) {
  struct alignas(kCount) Codes {
    std::uint8_t bits[kCount];
  } codes;
#pragma unroll
  for (int i = 0; i < kCount; ++i) codes.bits[i] = encode_fp8(floats.values[i] * inverse_scale);
  *static_cast<Codes*>(target) = codes;
}

/// Four codes as two pairs of f16, each of which is its code's value divided by `kDivisor`.
struct ExpandedCodes {
  std::uint32_t even;  ///< Codes 0 and 2.
  std::uint32_t odd;

#if __CUDA_ARCH__ >= 890
  static constexpr float kDivisor = 1;

  __device__ explicit ExpandedCodes(std::uint32_t codes)
      : even(expand(__byte_perm(codes, 0, 0x3120))), odd(expand(__byte_perm(codes, 0, 0x3120) >> 16)) {}

 private:
  __device__ static std::uint32_t expand(std::uint16_t pair) {
    const __half2_raw halves = __nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3);
    return halves.x | std::uint32_t{halves.y} << 16;
  }
#else
  static constexpr float kDivisor = 256;

  __device__ explicit ExpandedCodes(std::uint32_t codes) : even(expand(codes << 8)), odd(expand(codes)) {}

 private:
  /// Moves the fields of codes 1 and 3 to their f16 positions. Only a NaN carries into the exponent's highest bit.
  __device__ static std::uint32_t expand(std::uint32_t codes) {
    const std::uint32_t magnitudes = codes >> 1 & 0x3F803F80;
    return (codes & 0x80008000) | magnitudes | ((magnitudes + 0x00800080) & 0x40004000);
  }
#endif
};

}  // namespace rankwise::cuda
