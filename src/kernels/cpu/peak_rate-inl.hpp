// Loops of independent multiply-add instructions on registers, which measure the processor's peak rates.
// Highway compiles this file once for each instruction set.
#if defined(RANKWISE_CPU_PEAK_RATE_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef RANKWISE_CPU_PEAK_RATE_INL
#undef RANKWISE_CPU_PEAK_RATE_INL
#else
#define RANKWISE_CPU_PEAK_RATE_INL
#endif

#include "kernels/cpu/integer_gemm-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace rankwise::cpu::HWY_NAMESPACE {

/// Runs chains of `sum = multiply_add(sum)`, enough of them to hide its latency. Returns the number of vector lanes
/// that it updated.
template <class Tag, class MultiplyAdd>
HWY_INLINE Index run_chains(Tag tag, const MultiplyAdd& multiply_add) {
  constexpr Index kChainCount = 12;
  constexpr Index kChainLength = 1 << 14;
  hn::Vec<Tag> sums[kChainCount];
  for_each_tile_vector<kChainCount, 1>(
      [&](Index chain, Index /*vector*/) HWY_ATTR { sums[chain] = hn::Set(tag, static_cast<hn::TFromD<Tag>>(chain)); });
  for (Index i = 0; i < kChainLength; ++i) {
    for_each_tile_vector<kChainCount, 1>([&](Index chain, Index /*vector*/)
                                             HWY_ATTR { sums[chain] = multiply_add(sums[chain]); });
  }
  for_each_tile_vector<kChainCount, 1>([&](Index chain, Index /*vector*/) HWY_ATTR {
    auto lane = hn::GetLane(sums[chain]);
    hwy::PreventElision(lane);
  });
  return kChainCount * kChainLength * kLanes;
}

/// The integer instructions take the sum as a factor too, so that a compiler cannot hoist their products.
template <class T>
HWY_FLATTEN Index run_peak_loop(WeightEncoding encoding) {
  int divisor = 3;
  hwy::PreventElision(divisor);
  const Floats factor = splat(1 / static_cast<float>(divisor));
  if (encoding == WeightEncoding::int8) {
    return 4 * run_chains(kInts, [&](auto sum) HWY_ATTR {
             return add_pair_products(hn::BitCast(kShorts, sum), hn::BitCast(kShorts, factor), sum);
           });
  }
  if (encoding == WeightEncoding::int4) {
    const auto bytes = hn::BitCast(hn::RebindToSigned<ByteTag>(), factor);
    return 8 * run_chains(IntegerStep<WeightEncoding::int4>::SumTag(),
                          [&](auto sum) HWY_ATTR { return add_quad_products(hn::BitCast(kBytes, sum), bytes, sum); });
  }
  return 2 * kDepthPerInstruction<T> * run_chains(kFloats, [&](Floats sum) HWY_ATTR {
           if constexpr (std::is_same_v<Operand<T>, Bf16>) {
             const auto pairs = hn::BitCast(hn::Repartition<T, FloatTag>(), factor);
             Floats unused = splat(0);
             return hn::ReorderWidenMulAccumulate(kFloats, pairs, pairs, sum, unused);
           } else {
             return multiply_add_in_place(factor, factor, sum);
           }
         });
}

}  // namespace rankwise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
