// The inner loops of Gated DeltaNet.
// Highway compiles this file once for each instruction set.
#if defined(RANKWISE_CPU_DELTA_NET_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef RANKWISE_CPU_DELTA_NET_INL
#undef RANKWISE_CPU_DELTA_NET_INL
#else
#define RANKWISE_CPU_DELTA_NET_INL
#endif

#include <cmath>

#include "kernels/cpu/rows-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace rankwise::cpu::HWY_NAMESPACE {

inline void scale_padded_row(float* row, Index count, float factor) {
  for (Index i = 0; i < count; i += kLanes) store(load(row + i) * splat(factor), row + i);
}

inline void convolve_head(const ConvolutionParams& params) {
  const Index size = params.weights.column_count;
  const auto* const weights = params.weights.get_row<float>(0);
  for (Index row = 0; row < params.output.row_count; ++row) {
    const auto* const inputs = params.inputs.get_row<float>(row);
    auto* const output = params.output.get_row<float>(row);
    Floats squares = splat(0);
    for (Index i = 0; i < params.output.column_count; i += kLanes) {
      Floats sum = splat(0);
      for (Index tap = 0; tap < params.weights.row_count && i < size; ++tap) {
        sum = hn::MulAdd(load(inputs + tap * params.inputs.stride + i, size - i),
                         load(weights + tap * params.weights.stride + i, size - i), sum);
      }
      const Floats value = sum * sigmoid(sum);
      squares = hn::MulAdd(value, value, squares);
      store(value, output + i);
    }
    if (params.norm == 0) continue;
    const float length = std::sqrt(hn::ReduceSum(kFloats, squares) + kL2NormEpsilon);
    scale_padded_row(output, params.output.column_count, params.norm / length);
  }
}

inline void update_delta_tile(const DeltaStepParams& params) {
  constexpr Index kVectorCount = kStateTileColumns / kLanes;
  // This many rows have separate accumulators, to hide the latency of the multiply-adds.
  constexpr Index kRowCount = std::max<Index>(1, 4 / kVectorCount);
  const auto [key_size, query, key, value, decay, beta, source, target, output] = params;
  std::array<Floats, kRowCount * kVectorCount> sums;
  const auto reduce_sums = [&](Index vector) HWY_ATTR {
    Floats total = sums[vector];
#pragma GCC unroll 4
    for (Index row = 1; row < kRowCount; ++row) total = total + sums[row * kVectorCount + vector];
    return total;
  };

  sums.fill(splat(0));
  for (Index first = 0; first < key_size; first += kRowCount) {
#pragma GCC unroll 16
    for (Index i = 0; i < kRowCount * kVectorCount; ++i) {
      const Index row = first + i / kVectorCount;
      const Floats state = load(source.first + row * source.stride + i % kVectorCount * kLanes);
      sums[i] = hn::MulAdd(state, splat(key[row]), sums[i]);
    }
  }
  std::array<Floats, kVectorCount> updates;
#pragma GCC unroll 16
  for (Index i = 0; i < kVectorCount; ++i) {
    updates[i] = hn::NegMulAdd(reduce_sums(i), splat(decay), load(value + i * kLanes)) * splat(beta);
  }

  sums.fill(splat(0));
  for (Index first = 0; first < key_size; first += kRowCount) {
#pragma GCC unroll 16
    for (Index i = 0; i < kRowCount * kVectorCount; ++i) {
      const Index row = first + i / kVectorCount;
      const Index column = i % kVectorCount * kLanes;
      const Floats decayed = load(source.first + row * source.stride + column) * splat(decay);
      const Floats state = hn::MulAdd(updates[i % kVectorCount], splat(key[row]), decayed);
      store(state, target.first + row * target.stride + column);
      sums[i] = hn::MulAdd(state, splat(query[row]), sums[i]);
    }
  }
#pragma GCC unroll 16
  for (Index i = 0; i < kVectorCount; ++i) store(reduce_sums(i), output + i * kLanes);
}

/// Forward substitution: each token's update subtracts what the earlier updates of its chunk predict.
inline void solve_delta_chunk(const DeltaChunkParams& params) {
  const Index width = params.updates.column_count;
  const Strided<float> updates{params.updates.get_row<float>(0), params.updates.stride};
  // Element j of the first two is the decay from token j to the current token.
  std::array<float, kDeltaChunkRows> log_factors{};
  std::array<float, kDeltaChunkRows> factors{};
  std::array<float, kDeltaChunkRows> key_weights{};
  std::array<float, kDeltaChunkRows> query_weights{};
  float log_state_decay = 0;
  float state_decay = 1;
  for (Index row = 0; row < params.updates.row_count; ++row) {
    const float log_decay = params.log_decays.first[row * params.log_decays.stride];
    for (Index j = 0; j < row; ++j) log_factors[j] += log_decay;
    log_state_decay += log_decay;
    state_decay = hn::GetLane(exp_nonpositive(splat(log_state_decay)));
    for (Index j = 0; j <= row; j += kLanes) {
      const Floats factor = exp_nonpositive(load(&log_factors[j]));
      store(factor, &factors[j]);
      store(factor * load(params.key_products.get_row<float>(row) + j), &key_weights[j]);
      store(factor * load(params.query_products.get_row<float>(row) + j), &query_weights[j]);
    }
    const Floats beta = splat(params.betas.first[row * params.betas.stride]);
    const auto* const values = params.values.get_row<float>(row);
    auto* const outputs = params.outputs.get_row<float>(row);
    for (Index i = 0; i < width; i += kLanes) {
      float* const column = updates.first + i;
      Floats update = hn::NegMulAdd(load(column + row * updates.stride), splat(state_decay), load(values + i));
      Floats output = load(outputs + i) * splat(state_decay);
      for (Index j = 0; j < row; ++j) {
        const Floats earlier = load(column + j * updates.stride);
        update = hn::NegMulAdd(earlier, splat(key_weights[j]), update);
        output = hn::MulAdd(earlier, splat(query_weights[j]), output);
      }
      store(update * beta, column + row * updates.stride);
      store(hn::MulAdd(update * beta, splat(query_weights[row]), output), outputs + i);
    }
  }
  for (Index row = 0; row < params.updates.row_count; ++row) {
    scale_padded_row(params.updates.get_row<float>(row), width, factors[row]);
  }
  for (Index row = 0; row < params.state.row_count; ++row) {
    scale_padded_row(params.state.get_row<float>(row), width, state_decay);
  }
}

inline void normalize_delta_head(const GatedDeltaNetOp& op, const float* values, const float* gates, float* output) {
  const Index size = op.shape.heads.value_size;
  Floats squares = splat(0);
  for (Index i = 0; i < size; i += kLanes) {
    const Floats value = load(values + i, size - i);
    squares = hn::MulAdd(value, value, squares);
  }
  const Floats scale = splat(1 / std::sqrt(hn::ReduceSum(kFloats, squares) / static_cast<float>(size) + op.epsilon));
  for (Index i = 0; i < size; i += kLanes) {
    const Floats gate = load(gates + i, size - i);
    const Floats normalized = load(values + i) * scale * load(op.norm_weight + i, size - i);
    store(normalized * gate * sigmoid(gate), output + i, size - i);
  }
}

}  // namespace rankwise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
