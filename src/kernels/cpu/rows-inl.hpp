// The row-wise inner loops: conversions, norms, activations and softmax.
// Highway compiles this file once for each instruction set.
#if defined(RANKWISE_CPU_ROWS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef RANKWISE_CPU_ROWS_INL
#undef RANKWISE_CPU_ROWS_INL
#else
#define RANKWISE_CPU_ROWS_INL
#endif

#include <cmath>
#include <limits>

#include "kernels/cpu/vector-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace rankwise::cpu::HWY_NAMESPACE {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class T>
void store_scaled(const float* source, Index count, float factor, std::byte* target) {
  for (Index i = 0; i < count; i += kLanes) {
    store(load(source + i, count - i) * splat(factor), reinterpret_cast<T*>(target) + i);
  }
}

inline void convert_from_f32(const float* source, Index count, float factor, DType type, std::byte* target) {
  switch (type) {
    case DType::f32: return store_scaled<float>(source, count, factor, target);
    case DType::f16: return store_scaled<F16>(source, count, factor, target);
    case DType::bf16: return store_scaled<Bf16>(source, count, factor, target);
  }
}

template <class T>
void convert_to_f32(const std::byte* source, Index count, float* target) {
  const auto* const values = reinterpret_cast<const T*>(source);
  const Index full_count = count / kLanes * kLanes;
  for (Index i = 0; i < full_count; i += kLanes) store(load(values + i), target + i);
  if (full_count == count) return;
  std::array<T, kLanes> remainder{};
  std::copy(values + full_count, values + count, remainder.begin());
  store(load(remainder.data()), target + full_count, count - full_count);
}

inline void copy(const float* source, Index count, float* target) {
  convert_to_f32<float>(reinterpret_cast<const std::byte*>(source), count, target);
}

inline void add_norm(const AddNormOp& op, Index row) {
  const Index count = op.update.column_count;
  const float* residual = op.residual.data == nullptr ? nullptr : op.residual.get_row<float>(row);
  const float* update = op.update.get_row<float>(row);
  auto* sum = op.sum.get_row<float>(row);
  auto* output = op.output.get_row<float>(row);
  const Norm norm = op.norm;
  const Floats sum_scale = splat(op.get_sum_scale());

  Floats total = splat(0);
  for (Index i = 0; i < count; i += kLanes) {
    Floats value = load(update + i, count - i);
    if (op.update_bias != nullptr) value += load(op.update_bias + i, count - i);
    if (residual != nullptr) value += load(residual + i, count - i);
    value *= sum_scale;
    store(value, sum + i, count - i);
    total += value;
  }
  if (norm.kind == NormKind::none) return static_cast<void>(std::copy_n(sum, count, output));
  const float mean = norm.kind == NormKind::layer ? hn::ReduceSum(kFloats, total) / static_cast<float>(count) : 0;

  Floats squares = splat(0);
  for (Index i = 0; i < count; i += kLanes) {
    const Floats centered = load(sum + i, count - i, mean) - splat(mean);
    squares = hn::MulAdd(centered, centered, squares);
  }
  const float scale = 1 / std::sqrt(hn::ReduceSum(kFloats, squares) / static_cast<float>(count) + norm.epsilon);

  for (Index i = 0; i < count; i += kLanes) {
    const Floats normalized = (load(sum + i, count - i) - splat(mean)) * splat(scale);
    const Floats bias = norm.bias == nullptr ? splat(0) : load(norm.bias + i, count - i);
    store(hn::MulAdd(normalized, load(norm.weight + i, count - i), bias), output + i, count - i);
  }
}

HWY_INLINE Floats sigmoid(Floats x) {
  const Floats negative_exp = exp_nonpositive(hn::Neg(hn::Abs(x)));
  return hn::IfThenElse(x < splat(0), negative_exp, splat(1)) / (splat(1) + negative_exp);
}

/// The standard normal distribution function, within 8e-8: Abramowitz and Stegun, formula 26.2.17.
HWY_INLINE Floats normal_cdf(Floats x) {
  constexpr std::array kSeries = {0.319381530F, -0.356563782F, 1.781477937F, -1.821255978F, 1.330274429F};
  const Floats t = splat(1) / hn::MulAdd(hn::Abs(x), splat(0.2316419F), splat(1));
  const Floats density = exp_nonpositive(x * x * splat(-0.5F)) * splat(std::numbers::inv_sqrtpi / std::numbers::sqrt2);
  const Floats tail = density * t * evaluate_polynomial(t, kSeries);
  return hn::IfThenElse(x < splat(0), tail, splat(1) - tail);
}

/// Unlike `hn::Min`, this propagates a NaN in `x`.
HWY_INLINE Floats clamp_above(Floats x, float limit) { return hn::IfThenElse(x > splat(limit), splat(limit), x); }

/// Returns the activation of `x` times `up`.
HWY_INLINE Floats apply_activation(const ActivationEpilogue& epilogue, Floats x, Floats up) {
  constexpr float kTanhScale = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;  // 1 + tanh u = 2 sigmoid 2u
  switch (epilogue.function) {
    case Activation::silu: return x * sigmoid(x) * up;
    case Activation::gelu: return x * normal_cdf(x) * up;
    case Activation::gelu_tanh:
      return x * sigmoid(splat(kTanhScale) * x * hn::MulAdd(x * x, splat(0.044715F), splat(1))) * up;
    case Activation::clamped_swiglu: {
      const auto [alpha, limit] = epilogue.swiglu;
      const Floats gate = clamp_above(x, limit);
      return gate * sigmoid(splat(alpha) * gate) * (splat(1) - clamp_above(hn::Neg(clamp_above(up, limit)), limit));
    }
    case Activation::relu: break;
  }
  return hn::IfThenZeroElse(x < splat(0), x) * up;
}

inline void activate(const Matrix& y, const ActivationEpilogue& epilogue) {
  const Matrix output = epilogue.output;
  for (Index row = 0; row < y.row_count; ++row) {
    const float* source = y.get_row<float>(row);
    auto* target = output.get_row<float>(row);
    for (Index i = 0; i < output.column_count; i += kLanes) {
      Floats gate = load(source + i);
      Floats factor = splat(1);
      if (epilogue.gated) hn::LoadInterleaved2(kFloats, source + 2 * i, gate, factor);
      store(apply_activation(epilogue, gate, factor), target + i, output.column_count - i);
    }
  }
}

inline void apply_sigmoid_gate(const float* gates, float* values, Index count) {
  for (Index i = 0; i < count; i += kLanes) {
    store(load(values + i, count - i) * sigmoid(load(gates + i, count - i)), values + i, count - i);
  }
}

inline void apply_softcap(float cap, float* values, Index count) {
  for (Index i = 0; i < count; i += kLanes) {
    const Floats half_tanh = sigmoid(load(values + i, count - i) * splat(2 / cap)) - splat(0.5F);
    store(half_tanh * splat(2 * cap), values + i, count - i);
  }
}

inline void rotate(float* values, const float* cos_sin, Index count) {
  for (Index i = 0; i < count; i += kLanes) {
    const Floats value = load(values + i, count - i);
    const Floats factor = load(cos_sin + i, count - i);
    const Floats crossed = hn::Reverse2(kFloats, value) * hn::DupOdd(factor);
    store(hn::MulAddSub(value, hn::DupEven(factor), crossed), values + i, count - i);
  }
}

inline void apply_feature_map(const float* source, Index count, float* target) {
  for (Index i = 0; i < count; i += kLanes) {
    const Floats x = load(source + i, count - i);
    store(hn::IfThenElse(x > splat(0), x + splat(1), exp_nonpositive(hn::Neg(hn::Abs(x)))), target + i);
  }
}

template <class T>
float compute_score_bound(std::span<const float> query, const std::byte* key_minima, Index size) {
  const auto* const bounds = reinterpret_cast<const T*>(key_minima);
  Floats sums = splat(0);
  for (Index i = 0; i < std::ssize(query); i += kLanes) {
    const Floats q = load(&query[i], std::ssize(query) - i);
    sums = hn::MulAdd(q, hn::IfThenElse(q < splat(0), load(bounds + i), load(bounds + size + i)), sums);
  }
  return hn::ReduceSum(kFloats, sums);
}

template <class T>
void compute_softmax_weights(const Matrix& scores, Index count, const Matrix& weights, SoftmaxState* softmax) {
  // Separate passes let the processor overlap one row's reduction with the next row's loads.
  for (Index row = 0; row < scores.row_count; ++row) {
    const float* source = scores.get_row<float>(row);
    Floats maxima = splat(SoftmaxState{}.max_score);
    for (Index i = 0; i < count; i += kLanes) maxima = hn::Max(maxima, load(source + i));
    softmax[row].max_score = hn::ReduceMax(kFloats, maxima);
  }
  for (Index row = 0; row < scores.row_count; ++row) {
    const float* source = scores.get_row<float>(row);
    auto* target = weights.get_row<T>(row);
    const Floats max_score = splat(softmax[row].max_score);
    Floats exp_sums = splat(0);
    for (Index i = 0; i < count; i += kLanes) {
      const Floats weight = exp_nonpositive<T>(load(source + i) - max_score);
      store(weight, target + i);
      exp_sums += weight;
    }
    softmax[row].exp_sum = hn::ReduceSum(kFloats, exp_sums);
  }
}

inline void merge_partial(const PartialAttention& part, const PartialAttention& merged) {
  for (Index row = 0; row < merged.sums.row_count; ++row) {
    const SoftmaxState part_state = part.softmax[row];
    SoftmaxState& softmax = merged.softmax[row];
    const float max_score = std::max(softmax.max_score, part_state.max_score);
    const Floats merged_scale = exp_nonpositive(splat(softmax.max_score - max_score));
    const Floats part_scale = exp_nonpositive(splat(part_state.max_score - max_score));
    softmax = {max_score,
               hn::GetLane(hn::MulAdd(splat(softmax.exp_sum), merged_scale, splat(part_state.exp_sum) * part_scale))};
    const float* source = part.sums.get_row<float>(row);
    auto* target = merged.sums.get_row<float>(row);
    for (Index i = 0, count = merged.sums.column_count; i < count; i += kLanes) {
      store(hn::MulAdd(load(target + i), merged_scale, load(source + i) * part_scale), target + i);
    }
  }
}

inline float find_max_logit(std::span<const float> logits) {
  Floats maxima = splat(logits.front());
  auto is_finite = hn::FirstN(kFloats, kLanes);
  for (Index i = 0; i < std::ssize(logits); i += kLanes) {
    const Floats logit = load(&logits[i], std::ssize(logits) - i, logits.front());
    maxima = hn::Max(maxima, logit);
    is_finite = hn::And(is_finite, hn::Abs(logit) < splat(kInfinity));
  }
  return hn::AllTrue(kFloats, is_finite) ? hn::ReduceMax(kFloats, maxima) : std::numeric_limits<float>::quiet_NaN();
}

inline std::uint64_t sum_fixed_point_exp(std::span<const float> logits, float max_logit) {
  // Each term is split exactly into two 20-bit halves, because AVX2 cannot convert floats to 64-bit integers.
  constexpr std::uint64_t kHalfScale = 1 << 20;
  static_assert(kHalfScale * kHalfScale == kFixedPointExpScale);
  const hn::RebindToSigned<FloatTag> tag;
  auto high_sums = hn::Zero(tag);
  auto low_sums = hn::Zero(tag);
  for (Index i = 0; i < std::ssize(logits); i += kLanes) {
    const Floats logit = load(&logits[i], std::ssize(logits) - i, -kInfinity);
    const Floats term = exp_nonpositive(logit - splat(max_logit)) * splat(kHalfScale);
    const auto high = hn::ConvertInRangeTo(tag, term);
    high_sums += high;
    low_sums += hn::NearestInt((term - hn::ConvertTo(kFloats, high)) * splat(kHalfScale));
  }
  return hn::ReduceSum(tag, high_sums) * kHalfScale + hn::ReduceSum(tag, low_sums);
}

inline Index filter_logit_gaps(std::span<const float> logits, float max_logit, const SamplingState& state, Range range,
                               std::int32_t* gaps) {
  const hn::RebindToSigned<FloatTag> tag;
  const auto first = hn::Set(tag, static_cast<std::int32_t>(range.begin));
  const auto end = hn::Set(tag, static_cast<std::int32_t>(range.end));
  const Floats inverse_temperature = splat(state.inverse_temperature);
  Index count = 0;
  for (Index i = 0; i < std::ssize(logits); i += kLanes) {
    const Index remaining = std::ssize(logits) - i;
    const Floats scaled =
        (splat(max_logit) - load(&logits[i], remaining)) * inverse_temperature * splat(kLogitGapScale);
    const auto gap =
        hn::ConvertInRangeTo(tag, hn::IfThenElse(scaled < splat(kMaxLogitGap), scaled, splat(kMaxLogitGap)));
    const auto is_selected = hn::And(hn::FirstN(tag, remaining), hn::And(gap >= first, gap < end));
    hn::StoreU(hn::Compress(gap, is_selected), tag, gaps + count);
    count += static_cast<Index>(hn::CountTrue(tag, is_selected));
  }
  return count;
}

inline std::uint32_t compute_checksum(std::span<const std::byte> bytes) {
  constexpr Index kStreams = 4;
  const hn::RebindToUnsigned<FloatTag> tag;
  const auto* words = reinterpret_cast<const std::uint32_t*>(bytes.data());
  const Index length = std::ssize(bytes) / Index{sizeof *words} / kStreams;
  auto sums = hn::Zero(tag);
  for (Index i = 0; i < length; i += kLanes) {
    for (Index stream = 0; stream < kStreams; ++stream) sums += hn::LoadU(tag, words + stream * length + i);
  }
  return hn::ReduceSum(tag, sums);
}

}  // namespace rankwise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
