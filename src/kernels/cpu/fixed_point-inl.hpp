// The inner loops of fixed-point sums.
// Highway compiles this file once for each instruction set.
#if defined(RANKWISE_CPU_FIXED_POINT_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef RANKWISE_CPU_FIXED_POINT_INL
#undef RANKWISE_CPU_FIXED_POINT_INL
#else
#define RANKWISE_CPU_FIXED_POINT_INL
#endif

#include <limits>

#include "kernels/cpu/vector-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace rankwise::cpu::HWY_NAMESPACE {

using WordTag = hn::Repartition<std::int64_t, FloatTag>;
inline constexpr WordTag kWords;
inline constexpr hn::Half<FloatTag> kHalf;
inline constexpr Index kHalfLanes = kLanes / 2;

/// After an overflow the sums are unspecified, and the row's flag is set.
inline void add_fixed_point(const Matrix& block_sums, Strided<std::int64_t> sums, std::int64_t* overflow_flags) {
  const hn::RebindToUnsigned<FloatTag> bits;
  const Index count = block_sums.column_count;
  for (Index row = 0; row < block_sums.row_count; ++row) {
    const float* const source = block_sums.get_row<float>(row);
    std::int64_t* const target = sums.first + row * sums.stride;
    auto max_magnitude = hn::Zero(bits);  // As an integer, NaN exceeds every finite value.
    for (Index i = 0; i < count; i += kLanes) {
      const Floats value = load(source + i, count - i);
      max_magnitude = hn::Max(max_magnitude, hn::BitCast(bits, hn::Abs(value)));
      const Floats scaled = value * splat(kFixedPointScale);
      const auto add = [&](auto half, std::int64_t* words) HWY_ATTR {
        hn::StoreU(hn::LoadU(kWords, words) + hn::PromoteInRangeTo(kWords, half), kWords, words);
      };
      add(hn::LowerHalf(kHalf, scaled), target + i);
      add(hn::UpperHalf(kHalf, scaled), target + i + kHalfLanes);
    }
    if (!hn::AllTrue(bits, max_magnitude < hn::BitCast(bits, splat(kFixedPointBound)))) {
      overflow_flags[row * sums.stride] = 1;
    }
  }
}

inline void round_sums(const RoundSumsOp& op, Index row) {
  const std::int64_t* const sums = op.sums.get_row(row);
  auto* const output = op.output.get_row<float>(row);
  const auto round = [&](Index i) HWY_ATTR {
    return hn::DemoteTo(kHalf, hn::ConvertTo(hn::RebindToFloat<WordTag>(), hn::LoadU(kWords, sums + i)));
  };
  for (Index i = 0, count = op.sums.column_count; i < count; i += kLanes) {
    const bool has_overflow = op.sums.get_overflow_flags(row)[i / FixedPointSums::kGroupSize] > 0;
    const Floats scale = splat(has_overflow ? std::numeric_limits<float>::quiet_NaN() : 1 / kFixedPointScale);
    store(hn::Combine(kFloats, round(i + kHalfLanes), round(i)) * scale, output + i, count - i);
  }
}

}  // namespace rankwise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
