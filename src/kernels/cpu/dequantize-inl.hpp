// Conversion of a quantized weight's scales, zero points and 4-bit codes to f32.
// Highway compiles this file once for each instruction set.
#if defined(RANKWISE_CPU_DEQUANTIZE_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef RANKWISE_CPU_DEQUANTIZE_INL
#undef RANKWISE_CPU_DEQUANTIZE_INL
#else
#define RANKWISE_CPU_DEQUANTIZE_INL
#endif

#include "kernels/cpu/gemm-inl.hpp"
#include "kernels/cpu/memory.hpp"

HWY_BEFORE_NAMESPACE();
namespace rankwise::cpu::HWY_NAMESPACE {

using ByteTag = hn::Repartition<std::uint8_t, FloatTag>;
inline constexpr ByteTag kBytes;

/// The kernels treat an e2m1 code as the unsigned integer 2 * value + this.
inline constexpr int kFp4ZeroPoint = 12;

/// Returns the unsigned integer of the low nibble of each byte.
template <WeightEncoding kEncoding>
HWY_INLINE hn::Vec<ByteTag> decode_nibbles(hn::Vec<ByteTag> bytes) {
  const auto nibbles = bytes & hn::Set(kBytes, 15);
  if constexpr (kEncoding == WeightEncoding::int4) {
    return nibbles;
  } else {
    alignas(16) static constexpr auto kIntegers = [] {
      std::array<std::uint8_t, 16> integers{};
      for (std::uint8_t code = 0; std::uint8_t& integer : integers) {
        integer = static_cast<std::uint8_t>(2 * decode_weight(kEncoding, code++) + kFp4ZeroPoint);
      }
      return integers;
    }();
    return hn::TableLookupBytes(hn::LoadDup128(kBytes, kIntegers.data()), nibbles);
  }
}

/// For each row of a panel, an element of one group is (integer - zero_points[row]) * scales[row].
struct alignas(kCacheLine) GroupFactors {
  std::array<float, kPanelRows> scales;
  std::array<float, kPanelRows> zero_points;
};

/// Writes `get_vector(row)` for each vector of rows.
template <class GetVector>
HWY_INLINE void fill_panel_row(std::array<float, kPanelRows>& target, const GetVector& get_vector) {
#pragma GCC unroll 8
  for (Index row = 0; row < kPanelRows; row += kLanes) store(get_vector(row), &target[row]);
}

/// Writes the scales of `group`, and its zero points if the weight stores any.
HWY_INLINE void load_group_factors(const QuantizedPanels& weight, Index panel, Index group, GroupFactors& factors) {
  const std::byte* const scales = weight.scales.get_address(panel, group);
  const auto load_scales = [&]<class T>(std::type_identity<T>) HWY_ATTR {
    fill_panel_row(factors.scales, [&](Index row) HWY_ATTR { return load(reinterpret_cast<const T*>(scales) + row); });
  };
  if (weight.zero_points.column_count > 0) {
    const auto* const zero_points = reinterpret_cast<const std::int8_t*>(weight.zero_points.get_address(panel, group));
    fill_panel_row(factors.zero_points, [&](Index row) HWY_ATTR { return load(zero_points + row); });
  }
  // The one-byte types belong to e2m1 codes, whose integers are doubled.
  switch (weight.scale_type) {
    case ScaleType::f32: return load_scales(std::type_identity<float>());
    case ScaleType::f16: return load_scales(std::type_identity<F16>());
    case ScaleType::bf16: return load_scales(std::type_identity<Bf16>());
    case ScaleType::fp8_e4m3:
      return fill_panel_row(factors.scales, [&](Index row) HWY_ATTR {
        const auto* const row_scales = reinterpret_cast<const float*>(weight.row_scales.get_address(panel, 0));
        return load(reinterpret_cast<const Fp8*>(scales) + row) * splat(kFp8Divisor / 2) * load(row_scales + row);
      });
    case ScaleType::e8m0:
      return fill_panel_row(factors.scales, [&](Index row) HWY_ATTR {
        const auto exponents =
            hn::LoadU(hn::Rebind<std::uint8_t, FloatTag>(), reinterpret_cast<const std::uint8_t*>(scales) + row);
        const auto bits = hn::ShiftLeft<23>(hn::PromoteTo(hn::RebindToUnsigned<FloatTag>(), exponents));
        return hn::BitCast(kFloats, bits) * splat(0.5F);
      });
  }
}

/// Writes the zero points of a 4-bit weight that stores none.
HWY_INLINE void fill_zero_points(WeightEncoding encoding, GroupFactors& factors) {
  const Floats zero_point = splat(encoding == WeightEncoding::int4 ? kSymmetricZeroPoint : kFp4ZeroPoint);
  fill_panel_row(factors.zero_points, [&](Index /*row*/) HWY_ATTR { return zero_point; });
}

template <WeightEncoding kEncoding>
void dequantize_columns(const QuantizedPanels& weight, Index panel, Range columns, float* target) {
  const hn::RebindToSigned<FloatTag> words;
  const Index strip_stride = weight.codes.get_strip_stride();
  GroupFactors factors;
  fill_zero_points(kEncoding, factors);
  for (Index column = columns.begin, group = -1; column < columns.end; ++column, target += kPanelRows) {
    if (group != weight.column_groups[column]) {
      group = weight.column_groups[column];
      load_group_factors(weight, panel, group, factors);
    }
    const auto* const step = reinterpret_cast<const std::uint8_t*>(weight.codes.get_address(panel, column / 8 * 4));
    const auto shift = static_cast<int>(column % 4 * 8 + column % 8 / 4 * 4);
#pragma GCC unroll 8
    for (Index row = 0; row < kPanelRows; row += kLanes) {
      const auto codes =
          hn::ShiftRightSame(hn::BitCast(words, hn::LoadU(kBytes, step + get_row_offset(row, 4, strip_stride))), shift);
      const auto integers = hn::BitCast(words, decode_nibbles<kEncoding>(hn::BitCast(kBytes, codes)));
      const Floats value = hn::ConvertTo(kFloats, integers & hn::Set(words, 0xFF)) - load(&factors.zero_points[row]);
      store(value * load(&factors.scales[row]), target + row);
    }
  }
}

inline void dequantize(const QuantizedPanels& weight, Index panel, Range columns, float* target) {
  if (weight.encoding == WeightEncoding::int4) {
    return dequantize_columns<WeightEncoding::int4>(weight, panel, columns, target);
  }
  dequantize_columns<WeightEncoding::fp4_e2m1>(weight, panel, columns, target);
}

}  // namespace rankwise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
