// Vector types and arithmetic that the inner loops share.
// Highway compiles this file once for each instruction set.
#if defined(RANKWISE_CPU_VECTOR_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef RANKWISE_CPU_VECTOR_INL
#undef RANKWISE_CPU_VECTOR_INL
#else
#define RANKWISE_CPU_VECTOR_INL
#endif

#include <hwy/highway.h>

#include <array>
#include <numbers>
#include <type_traits>

#include "kernels/cpu/simd.hpp"

HWY_BEFORE_NAMESPACE();
namespace rankwise::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Bf16 = hwy::bfloat16_t;
using F16 = hwy::float16_t;
/// An e4m3 code.
enum class Fp8 : std::int8_t {};

using FloatTag = hn::CappedTag<float, kMaxLanes>;
using Floats = hn::Vec<FloatTag>;
inline constexpr FloatTag kFloats;
inline constexpr Index kLanes = hn::MaxLanes(kFloats);

/// The element type of a GEMM's left operand when the right operand has type T.
template <class T>
using Operand = std::conditional_t<HWY_NATIVE_DOT_BF16 && std::is_same_v<T, Bf16>, Bf16, float>;

HWY_INLINE Floats splat(float value) { return hn::Set(kFloats, value); }

template <class T>
HWY_INLINE Floats load(const T* source) {
  if constexpr (std::is_same_v<T, float>) {
    return hn::LoadU(kFloats, source);
  } else if constexpr (std::is_same_v<T, std::int8_t>) {
    const auto codes = hn::LoadU(hn::Rebind<T, FloatTag>(), source);
    return hn::ConvertTo(kFloats, hn::PromoteTo(hn::RebindToSigned<FloatTag>(), codes));
  } else if constexpr (std::is_same_v<T, Fp8>) {
    // The sign, exponent and mantissa move to their f16 positions, which divides the value by `kFp8Divisor`.
    const hn::Rebind<std::int16_t, FloatTag> halves;
    const auto codes = hn::LoadU(hn::Rebind<std::int8_t, FloatTag>(), reinterpret_cast<const std::int8_t*>(source));
    const auto bits = hn::AndNot(hn::Set(halves, 0x4000), hn::ShiftLeft<7>(hn::PromoteTo(halves, codes)));
    return hn::PromoteTo(kFloats, hn::BitCast(hn::Rebind<F16, FloatTag>(), bits));
  } else {
    return hn::PromoteTo(kFloats, hn::LoadU(hn::Rebind<T, FloatTag>(), source));
  }
}

template <class T>
HWY_INLINE void store(Floats values, T* target) {
  if constexpr (std::is_same_v<T, float>) {
    hn::StoreU(values, kFloats, target);
  } else {
    const hn::Rebind<T, FloatTag> tag;
    hn::StoreU(hn::DemoteTo(tag, values), tag, target);
  }
}

/// These access at most `count` elements. The remaining lanes are `fill_value`.
HWY_INLINE Floats load(const float* source, Index count, float fill_value = 0) {
  return HWY_LIKELY(count >= kLanes) ? load(source) : hn::LoadNOr(splat(fill_value), kFloats, source, count);
}

HWY_INLINE void store(Floats values, float* target, Index count) {
  HWY_LIKELY(count >= kLanes) ? store(values, target) : hn::StoreN(values, kFloats, target, count);
}

/// `coefficients` are in order of increasing degree.
template <std::size_t kTerms>
HWY_INLINE Floats evaluate_polynomial(Floats x, const std::array<float, kTerms>& coefficients) {
  Floats sum = splat(coefficients.back());
#pragma GCC unroll 8
  for (std::size_t i = kTerms - 1; i > 0; --i) sum = hn::MulAdd(sum, x, splat(coefficients[i - 1]));
  return sum;
}

/// Returns exp(x) for x <= 0, to the precision of T. Returns zero below -64, to avoid subnormals. Propagates NaN.
template <class T = float>
HWY_INLINE Floats exp_nonpositive(Floats x) {
  // The Taylor series of 2^f. For |f| <= 1/2, seven terms are within 2e-7 and five within 6e-5.
  static constexpr auto kSeries = [] {
    std::array<float, std::is_same_v<T, float> ? 7 : 5> series{};
    double term = 1;
    for (int degree = 0; float& coefficient : series) {
      coefficient = static_cast<float>(term);
      term *= std::numbers::ln2 / ++degree;
    }
    return series;
  }();
  // Adding this rounds to an integer, which lands in the low mantissa bits with the exponent bias added.
  const Floats shifter = splat(0x1.8p23F + 127);
  const Floats log2e = splat(std::numbers::log2e_v<float>);
  const Floats shifted = hn::MulAdd(x, log2e, shifter);
  const Floats fraction = hn::MulSub(x, log2e, shifted - shifter);
  const Floats power = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<FloatTag>(), shifted)));
  return hn::IfThenZeroElse(x < splat(-64), evaluate_polynomial(fraction, kSeries) * power);
}

}  // namespace rankwise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
