#include "loader/quantization/quantizer.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <limits>

// Each target adds build time, and AVX2 has most of the gain. The arrays need a fixed vector size.
#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SSE4 | (HWY_AVX2 - 1) | HWY_ALL_SVE | HWY_RVV)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "loader/quantization/quantizer.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace rankwise::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kFloats;
constexpr hn::RebindToSigned<decltype(kFloats)> kIntegers;
constexpr Index kLaneCount = hn::MaxLanes(kFloats);
using Vector = hn::Vec<decltype(kFloats)>;

/// A smaller divisor is treated as zero, so that its reciprocal is finite.
constexpr float kMinDivisor = 1e-30F;
constexpr std::int32_t kBf16Mask = -0x10000;

/// Returns an infinity or a NaN if a value is one: their bits order above those of all finite magnitudes.
float find_max_magnitude(std::span<const float> values) {
  constexpr std::int32_t kMagnitudeMask = std::numeric_limits<std::int32_t>::max();
  std::int32_t max_bits = 0;
  for (const float value : values) max_bits = std::max(max_bits, std::bit_cast<std::int32_t>(value) & kMagnitudeMask);
  return std::bit_cast<float>(max_bits);
}

/// Maps the largest magnitude to at most `max_code_value`, and returns the scale.
template <class Encode>
float quantize_to_bytes(std::span<const float> values, float max_code_value, std::byte* codes, const Encode& encode) {
  const auto bits = std::bit_cast<std::int32_t>(find_max_magnitude(values) / max_code_value);
  const auto scale = std::bit_cast<float>((bits + ~kBf16Mask) & kBf16Mask);
  const float reciprocal = scale < kMinDivisor ? 0 : 1 / scale;
  for (std::size_t i = 0; i < values.size(); ++i) codes[i] = static_cast<std::byte>(encode(values[i] * reciprocal));
  return scale;
}

std::uint8_t encode_int8(float value) {
  constexpr float kRoundingBias = 0x1.8p23F;  // The sum's lowest bits are the nearest integer, in two's complement.
  return static_cast<std::uint8_t>(std::bit_cast<std::uint32_t>(value + kRoundingBias));
}

Vector compute_reciprocal(Vector divisor) {
  return hn::IfThenElseZero(hn::Ge(hn::Abs(divisor), hn::Set(kFloats, kMinDivisor)),
                            hn::Div(hn::Set(kFloats, 1), divisor));
}

Vector round_to_int4(Vector value) { return hn::Round(hn::Clamp(value, hn::Set(kFloats, -8), hn::Set(kFloats, 7))); }

Vector round_to_bf16(Vector value) {
  const auto bits = hn::Add(hn::BitCast(kIntegers, value), hn::Set(kIntegers, 0x8000));
  return hn::BitCast(kFloats, hn::And(bits, hn::Set(kIntegers, kBf16Mask)));
}

/// Returns the int4 scale of each lane's group. It tries several codes for the value of largest magnitude, and refits
/// the scale to each rounding by least squares. Errors of large values have more weight, which lowers perplexity more
/// than the plain squared error does.
Vector search_int4_scale(std::span<const Vector> values) {
  constexpr std::array kExtremeCodes{-8.0F, -7.0F, -7.33F, -7.66F, -8.33F, -8.66F, -9.0F, 7.0F};
  const Vector zero = hn::Zero(kFloats);
  Vector extreme = zero;
  for (const Vector value : values) extreme = hn::IfThenElse(hn::Gt(hn::Abs(value), hn::Abs(extreme)), value, extreme);

  std::array<Vector, kMaxInt4GroupSize> normalized;
  std::array<Vector, kMaxInt4GroupSize> weights;
  const Vector reciprocal = compute_reciprocal(extreme);
  Vector square_sum = zero;
  for (std::size_t i = 0; i < values.size(); ++i) {
    normalized[i] = hn::Mul(values[i], reciprocal);
    square_sum = hn::Add(square_sum, hn::Mul(normalized[i], normalized[i]));
  }
  const Vector mean_square = hn::Div(square_sum, hn::Set(kFloats, static_cast<float>(values.size())));
  for (std::size_t i = 0; i < values.size(); ++i) {
    weights[i] = hn::Sqrt(hn::Add(mean_square, hn::Mul(normalized[i], normalized[i])));
  }

  Vector best_scale = zero;
  Vector best_gain = zero;
  for (const float extreme_code : kExtremeCodes) {
    Vector correlation = zero;
    Vector code_norm = zero;
    for (std::size_t i = 0; i < values.size(); ++i) {
      const Vector code = round_to_int4(hn::Mul(normalized[i], hn::Set(kFloats, extreme_code)));
      const Vector weighted_code = hn::Mul(weights[i], code);
      correlation = hn::Add(correlation, hn::Mul(weighted_code, normalized[i]));
      code_norm = hn::Add(code_norm, hn::Mul(weighted_code, code));
    }
    const Vector scale = hn::Mul(correlation, compute_reciprocal(code_norm));
    const Vector gain = hn::Mul(scale, correlation);  // The decrease of the weighted squared error.
    best_scale = hn::IfThenElse(hn::Gt(gain, best_gain), scale, best_scale);
    best_gain = hn::Max(gain, best_gain);
  }
  return round_to_bf16(hn::Mul(best_scale, extreme));
}

/// Quantizes up to `kLaneCount` groups. Each has its own lane, so no sum depends on the vector size.
void quantize_to_int4(const float* values, Index group_count, Index group_size, std::byte* codes, float* scales) {
  const auto lanes = hn::Min(hn::Iota(kIntegers, 0), hn::Set(kIntegers, static_cast<std::int32_t>(group_count - 1)));
  const auto offsets = hn::Mul(lanes, hn::Set(kIntegers, static_cast<std::int32_t>(group_size)));
  std::array<Vector, kMaxInt4GroupSize> transposed;
  for (Index i = 0; i < group_size; ++i) transposed[i] = hn::GatherIndex(kFloats, values + i, offsets);
  const Vector scale = search_int4_scale(std::span(transposed).first(group_size));
  hn::StoreN(scale, kFloats, scales, group_count);

  constexpr hn::Rebind<std::uint8_t, decltype(kFloats)> kBytes;
  std::array<float, kLaneCount> reciprocals;
  hn::StoreU(compute_reciprocal(scale), kFloats, reciprocals.data());
  for (Index group = 0; group < group_count; ++group) {
    for (Index i = group * group_size; i < (group + 1) * group_size; i += kLaneCount) {
      const Vector code = round_to_int4(hn::Mul(hn::LoadU(kFloats, values + i), hn::Set(kFloats, reciprocals[group])));
      const auto biased = hn::Add(hn::ConvertTo(kIntegers, code), hn::Set(kIntegers, kSymmetricZeroPoint));
      hn::StoreU(hn::DemoteTo(kBytes, biased), kBytes, reinterpret_cast<std::uint8_t*>(codes + i));
    }
  }
}

bool quantize_all_groups(WeightEncoding encoding, std::span<const float> values, Index group_size, std::byte* codes,
                         float* scales) {
  static_assert(kMinInt4GroupSize % kLaneCount == 0);
  if (!(find_max_magnitude(values) <= std::numeric_limits<float>::max())) return false;
  const Index group_count = std::ssize(values) / group_size;
  const Index step = encoding == WeightEncoding::int4 ? kLaneCount : 1;
  for (Index group = 0; group < group_count; group += step) {
    const auto group_values = values.subspan(group * group_size, group_size);
    std::byte* const group_codes = codes + group * group_size;
    if (encoding == WeightEncoding::int4) {
      quantize_to_int4(group_values.data(), std::min(step, group_count - group), group_size, group_codes,
                       scales + group);
    } else if (encoding == WeightEncoding::int8) {
      scales[group] = quantize_to_bytes(group_values, 127, group_codes, [](float value) { return encode_int8(value); });
    } else {
      scales[group] = quantize_to_bytes(group_values, 448, group_codes, [](float value) { return encode_fp8(value); });
    }
  }
  return true;
}

}  // namespace
}  // namespace rankwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rankwise {
namespace {

HWY_EXPORT(quantize_all_groups);

}  // namespace

bool quantize_groups(WeightEncoding encoding, std::span<const float> values, Index group_size, std::byte* codes,
                     float* scales) {
  return HWY_DYNAMIC_DISPATCH(quantize_all_groups)(encoding, values, group_size, codes, scales);
}

}  // namespace rankwise
#endif
