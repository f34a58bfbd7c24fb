#include "kernels/cpu/simd.hpp"

// Each target adds build time, and these are no faster than the next lower one. Tiles need a fixed vector size.
#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_AVX3_SPR | HWY_AVX10_2 | HWY_ALL_SVE | HWY_RVV)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/delta_net-inl.hpp"
#include "kernels/cpu/fixed_point-inl.hpp"
#include "kernels/cpu/gemm-inl.hpp"
#include "kernels/cpu/integer_gemm-inl.hpp"
#include "kernels/cpu/peak_rate-inl.hpp"
#include "kernels/cpu/rows-inl.hpp"

namespace rankwise::cpu::HWY_NAMESPACE {
namespace {

template <class T>
Simd make_typed_simd(DType dtype) {
  return {.name = hwy::TargetName(HWY_TARGET),
          .dtype = dtype,
          .operand_type = std::is_same_v<Operand<T>, Bf16> ? DType::bf16 : DType::f32,
          .multiply = multiply<T>,
          .multiply_f32 = multiply<float>,
          .multiply_fp8 = multiply_fp8,
          .multiply_int8 = multiply<std::int8_t>,
          .add_scaled = add_scaled,
          .dequantize = dequantize,
          .quantize_row = quantize_row,
          .multiply_integer = multiply_integer,
          .convert_from_f32 = convert_from_f32,
          .convert_to_f32 = convert_to_f32<T>,
          .copy = copy,
          .add_norm = add_norm,
          .activate = activate,
          .apply_sigmoid_gate = apply_sigmoid_gate,
          .apply_softcap = apply_softcap,
          .rotate = rotate,
          .apply_feature_map = apply_feature_map,
          .delta_net = {convolve_head, update_delta_tile, solve_delta_chunk, normalize_delta_head},
          .compute_score_bound = compute_score_bound<T>,
          .add_fixed_point = add_fixed_point,
          .round_sums = round_sums,
          .compute_softmax_weights = compute_softmax_weights<Operand<T>>,
          .merge_partial = merge_partial,
          .find_max_logit = find_max_logit,
          .sum_fixed_point_exp = sum_fixed_point_exp,
          .filter_logit_gaps = filter_logit_gaps,
          .compute_checksum = compute_checksum,
          .run_peak_loop = run_peak_loop<T>};
}

Simd make_simd(DType dtype) {
  switch (dtype) {
    case DType::f32: return make_typed_simd<float>(dtype);
    case DType::f16: return make_typed_simd<F16>(dtype);
    case DType::bf16: return make_typed_simd<Bf16>(dtype);
  }
  std::unreachable();
}

}  // namespace
}  // namespace rankwise::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace rankwise::cpu {
namespace {

HWY_EXPORT(make_simd);

/// Highway gives better targets lower bits.
std::int64_t get_targets_above(InstructionSet limit) {
  switch (limit) {
    case InstructionSet::avx512: return HWY_AVX3 - 1;
    case InstructionSet::avx2: return HWY_AVX2 - 1;
    case InstructionSet::baseline: return HWY_SSE2 - 1;
    case InstructionSet::best: break;
  }
  return 0;
}

}  // namespace

Simd select_simd(DType dtype, InstructionSet limit) {
  hwy::GetChosenTarget().Update((hwy::SupportedTargets() & ~get_targets_above(limit)) | HWY_STATIC_TARGET);
  return HWY_DYNAMIC_DISPATCH(make_simd)(dtype);
}

}  // namespace rankwise::cpu
#endif
