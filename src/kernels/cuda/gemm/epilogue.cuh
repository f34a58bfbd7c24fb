#pragma once

#include <variant>

#include "kernels/cuda/attention/cache_layout.cuh"
#include "kernels/cuda/common/head_math.cuh"

namespace rankwise::cuda {

/// A LinearOp's bias and epilogue, in a form that a kernel can take.
class DeviceEpilogue {
 public:
  explicit DeviceEpilogue(const LinearOp& op) : DeviceEpilogue(op.epilogue, op.bias, op.weight->get_row_count()) {}

  DeviceEpilogue(const Epilogue& epilogue, const float* bias, Index width)
      : bias_(bias), width_(static_cast<int>(width)) {
    if (const auto* store = std::get_if<StoreEpilogue>(&epilogue)) {
      output_ = store->output;
    } else if (const auto* activate = std::get_if<ActivationEpilogue>(&epilogue)) {
      kind_ = activate->gated ? Kind::gate : Kind::activate;
      function_ = activate->function;
      swiglu_ = activate->swiglu;
      output_ = activate->output;
    } else {
      kind_ = Kind::rotate;
      rotate_ = std::get<RopeCacheEpilogue>(epilogue);
      output_ = rotate_.queries;
      if (const KvFormat& format = rotate_.cache.format; format.is_fp8) {
        inverse_key_scale_ = 1 / format.key_scale;
        inverse_value_scale_ = 1 / format.value_scale;
      }
    }
  }

  constexpr const Matrix& get_output() const { return output_; }
  constexpr int get_width() const { return width_; }

  /// Returns whether `count` adjacent columns can be processed together, which requires that they are in one head. Two
  /// always can.
  bool supports_width(int count) const {
    const Heads& heads = rotate_.cache.heads;
    return heads.key_size % count == 0 && heads.value_size % count == 0;
  }

  /// What the epilogue needs for y[row][column, column + kCount), apart from y. It can be loaded while y is computed.
  template <int kCount>
  struct Operands {
    void* target = nullptr;  ///< Null if the values are discarded.
    int valid = 0;
    float inverse_scale = 0;  ///< Positive if `target` is in an FP8 cache.
    Floats<kCount> bias = {};
    Floats<kCount> cos_sin = {};
  };

  template <class T, int kCount>
  __device__ Operands<kCount> prepare(int row, int column) const {
    Operands<kCount> operands{.valid = width_ - column};
    if (operands.valid <= 0) return operands;
    if (bias_ != nullptr) operands.bias = load<kCount>(bias_ + column, operands.valid);
    operands.target =
        output_.get_row(row) + (kind_ == Kind::gate ? column / 2 : column) * get_element_size(output_.type);
    if (kind_ == Kind::rotate) prepare_head<T>(row, column, operands);
    return operands;
  }

  /// `gated_factor` multiplies the result of a gated activation.
  template <class T, int kCount>
  __device__ void finish(const Operands<kCount>& operands, Floats<kCount> y, float gated_factor = 1) const {
    if (operands.target == nullptr) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) y.values[i] += operands.bias.values[i];
    if (kind_ == Kind::gate) {
      Floats<kCount / 2> gated;
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) gated.values[i] = y.values[2 * i];
      activate(gated);
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) gated.values[i] *= transform_up(y.values[2 * i + 1]) * gated_factor;
      return store(static_cast<T*>(operands.target), gated, operands.valid / 2);
    }
    if (kind_ == Kind::activate) activate(y);
    if (kind_ == Kind::rotate) {
#pragma unroll
      for (int i = 0; i < kCount; i += 2) multiply_complex(&y.values[i], &operands.cos_sin.values[i]);
      if (operands.inverse_scale > 0) return store_codes(operands.target, y, operands.inverse_scale);
    }
    if (output_.type == DType::f32) return store(static_cast<float*>(operands.target), y, operands.valid);
    store(static_cast<T*>(operands.target), y, operands.valid);
  }

 private:
  enum class Kind : std::uint8_t { store, activate, gate, rotate };

  __device__ float transform_up(float up) const {
    if (function_ != Activation::clamped_swiglu) return up;
    return (fabsf(up) > swiglu_.limit ? copysignf(swiglu_.limit, up) : up) + 1;
  }

  template <int kCount>
  __device__ void activate(Floats<kCount>& xs) const {
    const auto apply = [&](auto function) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) xs.values[i] = function(xs.values[i]);
    };
    const auto times_sigmoid = [](float x, float z) { return __fdividef(x, 1 + __expf(-z)); };
    switch (function_) {
      case Activation::silu: return apply([&](float x) { return times_sigmoid(x, x); });
      case Activation::gelu: return apply([](float x) { return 0.5F * x * (1 + erff(x * 0.70710678F)); });
      case Activation::gelu_tanh:  // (1 + tanh z) / 2 is the sigmoid of 2z.
        return apply([&](float x) { return times_sigmoid(x, 1.59576912F * x * (1 + 0.044715F * x * x)); });
      case Activation::relu: return apply([](float x) { return x < 0 ? 0 : x; });
      case Activation::clamped_swiglu:
        return apply([&](float x) {
          const float gate = x > swiglu_.limit ? swiglu_.limit : x;
          return times_sigmoid(gate, swiglu_.alpha * gate);
        });
    }
  }

  template <class T, int kCount>
  __device__ void prepare_head(int row, int column, Operands<kCount>& operands) const {
    const Heads& heads = rotate_.cache.heads;
    const int slot = rotate_.slots[row];
    const int values_start = (heads.query_count + heads.kv_count) * heads.key_size;
    const bool is_value = column >= values_start;
    const unsigned size = is_value ? heads.value_size : heads.key_size;
    const unsigned section_column = column - (is_value ? values_start : 0);
    const auto head = static_cast<int>(section_column / size);
    const auto head_column = static_cast<int>(section_column % size);
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const bool rotated = !is_value && head_column + i < static_cast<int>(rotate_.cos_sin.column_count);
      const float* const angle =
          static_cast<const float*>(rotate_.cos_sin.data) + row * rotate_.cos_sin.stride + head_column + i;
      reinterpret_cast<Floats<2>&>(operands.cos_sin.values[i]) = rotated ? load<2>(angle) : Floats<2>{{1, 0}};
    }
    if (column < static_cast<int>(output_.column_count)) return;
    const unsigned slot_index = slot;
    const int kv_head = is_value ? head : head - heads.query_count;
    const auto get_target = [&]<class Stored>(Stored) -> void* {
      return get_page_keys<Stored>(rotate_.cache, slot_index / kPageTokens, kv_head) +
             (is_value ? kPageTokens * heads.key_size : 0) +
             get_page_offset<Stored>(slot_index % kPageTokens, head_column, size);
    };
    void* const target = rotate_.cache.format.is_fp8 ? get_target(KvCode{}) : get_target(T{});
    operands.inverse_scale = is_value ? inverse_value_scale_ : inverse_key_scale_;
    operands.target =
        slot >= 0 && rotate_.cache.partition.owns_block(slot_index / kPageTokens, kv_head) ? target : nullptr;
  }

  Kind kind_ = Kind::store;
  Activation function_ = Activation::silu;
  SwigluParams swiglu_;
  const float* bias_;
  int width_;
  float inverse_key_scale_ = 0;
  float inverse_value_scale_ = 0;
  Matrix output_;
  RopeCacheEpilogue rotate_;
};

}  // namespace rankwise::cuda
